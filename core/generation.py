"""A request to generate, and what comes back."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from .errors import RequestError
from .requests import Json


@dataclass(frozen=True, slots=True)
class Chunking:
    chunk_min: int = 1
    chunk_factor: float = 2
    chunk_max: int = 1

    def sizes(self) -> Iterator[int]:
        """The tokens that each reply waits for."""
        yield 1
        size = float(self.chunk_min)
        while True:
            yield int(size)
            size = min(size * self.chunk_factor, max(self.chunk_max, self.chunk_min))


@dataclass(frozen=True, slots=True)
class MediaInput:
    index: int
    modality: str
    hash: str
    offset: int
    length: int
    is_embed: list[bool]
    tensors: bytes
    source: bytes
    uuid: str | None = None

    @property
    def embeddings(self) -> int:
        return sum(self.is_embed) if self.is_embed else self.length

    def error(self, what: str) -> RequestError:
        where = f"prompt.features[{self.index}]"
        return RequestError(f"{where} {what}.", where)


@dataclass(slots=True)
class GenerationRequest:
    token_ids: list[int]
    sampling: Json
    """The keys of vLLM's `SamplingParams` that this call sets."""
    rendered_sampling: Json = field(default_factory=dict)
    set_by_client: list[str] = field(default_factory=list)
    media: list[MediaInput] = field(default_factory=list)
    mm_processor_kwargs: Json = field(default_factory=dict)
    media_io_kwargs: Json = field(default_factory=dict)
    parse_context: Json | None = None
    reasoning_ended: bool | None = None
    reasoning_parser_kwargs: Json | None = None
    model: str = ""
    cache_salt: str | None = None
    priority: int = 0
    chunking: Chunking = Chunking()
    whole: bool = False
