"""Asks a live vLLM server what it makes of a request."""

import json
import ssl
import urllib.error
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any

import msgspec

from ....core.engine_match import RenderFingerprint
from ....core.errors import FatalError, shorten
from ....core.routes import FINGERPRINT_PATH, PATH_OF_API
from ..saved import Saved

# vLLM's /tokenize has no such fields, so it would count a request that sets them differently.
_BEYOND_TOKENIZE = ("truncate_prompt_tokens", "documents", "suffix")


@dataclass(frozen=True, slots=True)
class Prompt:
    token_ids: list[int]
    spans: list[tuple[int, int]] = field(default_factory=list)
    """Each feature's offset and length, in prompt order."""
    hashes: list[str] = field(default_factory=list)
    masks: list[list[bool]] | None = None
    """None if there are no features, and from a vLLM before 0.35, which does not give them."""


class NotComparable(Exception):
    pass


class Reference:
    def __init__(self, url: str, api_key: str | None, authorities: str | None) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._tls = ssl.create_default_context()
        if authorities:
            self._tls.load_verify_locations(authorities)
        status, models = self._call("/v1/models", None)
        if status != 200:
            raise FatalError(f"{self._url}/v1/models answered {status}. Is it a vLLM server?")
        self.model: str = models["data"][0].get("root") or ""
        """MODEL as the server was launched."""
        self.name: str = models["data"][0]["id"]
        self.max_model_len: int = models["data"][0].get("max_model_len") or 1 << 30
        self.adapters: dict[str, str] = {
            card["id"]: card.get("root") or "" for card in models["data"] if card.get("parent")
        }
        """Each one's path."""
        status, reply = self._call("/version", None)
        self.version: str | None = reply.get("version") if status == 200 else None
        """None if a proxy keeps that route to itself."""
        self.fingerprint: RenderFingerprint | None = None
        """vLLM has that route since 0.36, with --enable-scale-out."""
        with suppress(msgspec.ValidationError):
            self.fingerprint = msgspec.convert(
                self._call(FINGERPRINT_PATH, None)[1], RenderFingerprint
            )
        self.renders = self._call("/v1/completions/render", {"prompt": "a"})[0] not in (403, 404)
        """`vllm serve` has the render routes only with --enable-scale-out."""

    def render(self, request: Saved) -> list[Prompt] | str:
        """The prompts, or the message of its refusal."""
        body = request.body
        if self.renders:
            status, reply = self._call(
                f"{PATH_OF_API[request.api]}/render", body | {"mm_payload": "none"}
            )
            if status == 404 and reply.get("detail"):  # An older vLLM lacks the route.
                raise NotComparable
        elif not _suits_tokenize(request):
            raise NotComparable
        else:
            status, reply = self._call("/tokenize", body)
        if status != 200:
            return _message(reply)
        if not self.renders:
            return [Prompt(reply["tokens"])]
        return [_prompt(one) for one in (reply if isinstance(reply, list) else [reply])]

    def generate_one_token(self, request: Saved) -> None:
        status, reply = self._call(PATH_OF_API[request.api], request.body | {"max_tokens": 1})
        if status != 200:
            raise FatalError(f"{self._url} does not generate: {status}, {_message(reply)}")

    def decode(self, token_ids: list[int]) -> str:
        return self._call("/detokenize", {"tokens": token_ids})[1].get("prompt", "?")

    def _call(self, path: str, body: object) -> tuple[int, Any]:
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self._url + path, data, self._headers)
            try:
                reply = urllib.request.urlopen(request, timeout=120, context=self._tls)
            except urllib.error.HTTPError as refusal:
                reply = refusal
            with reply:
                if reply.status == 401:
                    raise FatalError(f"{self._url} refuses the key. Set --vllm-api-key")
                return reply.status, json.load(reply)
        except (OSError, ValueError, HTTPException) as error:
            raise FatalError(f"no answer from vLLM at {self._url}{path}: {error}") from None


def _suits_tokenize(request: Saved) -> bool:
    if request.api not in ("chat", "completion") or any(map(request.body.get, _BEYOND_TOKENIZE)):
        return False
    return isinstance(request.body.get("prompt", ""), str)


def _message(refusal: dict[str, Any]) -> str:
    return shorten(str(refusal.get("error", {}).get("message", refusal)), 300)


def _prompt(reply: dict[str, Any]) -> Prompt:
    features = reply.get("features") or {"mm_placeholders": {}}
    items = [
        item
        for modality, spans in features["mm_placeholders"].items()
        for item in zip(spans, features["mm_hashes"][modality], strict=True)
    ]
    items.sort(key=lambda item: item[0]["offset"])
    return Prompt(
        reply["token_ids"],
        [(span["offset"], span["length"]) for span, _ in items],
        [item_hash for _, item_hash in items],
        [span["is_embed"] or [] for span, _ in items if "is_embed" in span] or None,
    )
