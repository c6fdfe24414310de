"""What a stock engine says of itself, and whether it renders as a sidecar does."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from yarl import URL

from .errors import FatalError

_BUILD_TAG = re.compile(r"\+[^;]*")


class Card(msgspec.Struct):
    """A model or an adapter in an engine's `/v1/models`."""

    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class Cards(msgspec.Struct):
    data: list[Card]


class Version(msgspec.Struct):
    version: str


class _Manifest(msgspec.Struct):
    files: dict[str, Any] = {}
    flags: dict[str, Any] = {}


class RenderFingerprint(msgspec.Struct):
    """The reply of vLLM's `/inference/v1/render_fingerprint`."""

    render_fingerprint: str
    """A digest of the manifest, and then the versions of vLLM and of its tokenizer's library."""
    manifest: _Manifest = msgspec.field(default_factory=_Manifest)


def engine_url(text: str, flag: str) -> URL:
    """Without any `/v1` at its end, which OpenAI's clients want there."""
    base = (text if "://" in text else f"http://{text}").rstrip("/")
    with suppress(ValueError):
        url = URL(base.removesuffix("/models").removesuffix("/v1"))
        is_a_socket = text.startswith("unix:")
        if url.scheme in ("http", "https") and url.host and not (url.query or is_a_socket):
            return url
    raise FatalError(f"{flag} needs a URL such as http://engine:8000")


def same_version(ours: str, theirs: str) -> bool:
    """A build's tag, as in 0.36.0+cu129, changes no token."""
    return _BUILD_TAG.sub("", ours) == _BUILD_TAG.sub("", theirs)


def differences(ours: RenderFingerprint, theirs: RenderFingerprint) -> list[str]:
    """The names of the files and flags that differ. Empty only if the two agree."""
    if same_version(ours.render_fingerprint, theirs.render_fingerprint):
        return []
    files = _differing_keys(ours.manifest.files, theirs.manifest.files)
    flags = _differing_keys(ours.manifest.flags, theirs.manifest.flags)
    named = [*files, *[f"--{flag.replace('_', '-')}" for flag in flags]]
    own_tag, their_tag = (one.render_fingerprint.rpartition(":")[2] for one in (ours, theirs))
    return named or [f"{own_tag} here, and {their_tag} there"]


def _differing_keys(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
