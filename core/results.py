"""What rendering gives back."""

from dataclasses import dataclass, field
from typing import TypedDict

import msgspec

from .requests import BlockHashing, Json


class Span(TypedDict):
    offset: int
    length: int
    is_embed: list[bool] | None


class Features(TypedDict):
    """A prompt's media by modality, as in vLLM's HTTP reply. Tensors are in base64."""

    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[Span]]
    kwargs_data: dict[str, list[str | None]] | None
    mm_metadata: dict[str, list[str | None]] | None


def in_prompt_order(features: Features | None) -> list[tuple[str, int, Span]]:
    """Each item's modality, its index within that, and its span."""
    by_modality = features["mm_placeholders"].items() if features else ()
    items = ((m, index, span) for m, spans in by_modality for index, span in enumerate(spans))
    return sorted(items, key=lambda item: item[2]["offset"])


@dataclass(frozen=True, slots=True)
class Digests:
    """Block hashes of `size` bytes each, one after the other."""

    data: bytes
    size: int

    def __len__(self) -> int:
        return len(self.data) // self.size

    def first(self, count: int) -> "Digests":
        return Digests(self.data[: count * self.size], self.size)


class Rendered(msgspec.Struct):
    """One prompt."""

    token_ids: bytes
    """Little-endian 32-bit IDs, which is both what fastokens makes and what protobuf sends."""
    features: Features | None
    generation: Json | None
    """The other keys of vLLM's reply, if they were asked for."""
    model: str | None = None
    cache_salt: str | None = None
    omit_ids: bool = False
    text: str = ""
    set_by_client: list[str] = []
    sources: dict[str, list[bytes]] = {}
    """By modality, the items' files, in the order of their hashes, if they were asked for."""
    uuids: dict[str, list[str | None]] = {}
    """The images' uuids, if any has one and their files or tensors were asked for."""
    mm_processor_kwargs: Json | None = None
    media_io_kwargs: Json | None = None
    block_hashes: Digests | None = None
    token_strings: list[str] | None = None
    """Each token as text, if `/tokenize` was asked for that."""

    @property
    def token_count(self) -> int:
        return len(self.token_ids) // 4


class Report(msgspec.Struct, array_like=True, gc=False):
    """How one request was rendered, for the front."""

    tokens: int = 0
    seconds: dict[str, float] = {}
    fast_paths: list[str] = []
    fallbacks: list[tuple[str, str]] = []
    """Each fast path that stepped aside, and why."""
    caches: list[tuple[str, int, int]] = []
    """Each cache's name, hits and misses."""
    model: str = ""
    """The model's first served name, or empty if the request named none that is served."""
    others: "list[Report]" = []
    """The reports for a batch's further models."""


@dataclass(frozen=True, slots=True)
class Fingerprint:
    vocabulary: str
    template: str
    hash_model: str
    processor: str
    dtype: str


@dataclass(slots=True)
class ModelInfo:
    model: str
    served_names: list[str]
    loras: dict[str, str]
    max_model_len: int
    modalities: list[str]
    vllm_version: str
    fingerprint: Fingerprint
    render_fingerprint: Json | None = None
    """vLLM's own fingerprint of the model's files and flags, as its HTTP route gives it."""
    reads_clock: bool = True
    hashing: BlockHashing = field(default_factory=BlockHashing)
    paths_off: dict[str, str] = field(default_factory=dict)
    """The fast paths that are off, each with its reason."""
