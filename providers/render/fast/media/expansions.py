"""What an item's placeholder becomes. For an image, that is remembered by its size."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from cachetools import LRUCache
from vllm.multimodal.processing import BaseMultiModalProcessor

from .....core.errors import Reason, RequestError
from .....core.fast_paths import StepAside
from .....core.packed_ids import pack
from .....core.requests import Json
from .....core.results import Report
from ....upstream.media.image_families import Family, Size
from ....upstream.media.light_processor import LightProcessor, Processed
from ...memory.plain_data import exact_bytes

_ENTRY_BYTES, _TOKEN_BYTES = 2500, 14


class Replacement(msgspec.Struct):
    """A placeholder's packed IDs, and those that take their place."""

    old: bytes
    new: bytes
    is_embed: Any


class Expansion(msgspec.Struct):
    processed: Processed
    token_count: int
    replacement: Replacement | None
    """None if only vLLM's own code can put it into a prompt."""


class Expansions:
    def __init__(
        self,
        stock: BaseMultiModalProcessor,
        processor: LightProcessor,
        family: Family,
        cache_bytes: int,
    ) -> None:
        self._stock, self._processor, self._family = stock, processor, family
        self._known = LRUCache[Hashable, list[Expansion]](cache_bytes, bytes_of)

    def of(self, sizes: Sequence[Size], options: Json, report: Report) -> list[Expansion]:
        # In some untested families one image's layout depends on the others.
        groups = [(size,) for size in sizes] if self._family.tested else [tuple(sizes)]
        expansions, misses, options_key = [], 0, exact_bytes(options)
        for group in groups:
            if (known := self._known.get((group, options_key))) is None:
                known, misses = self._for_new_sizes(group, options), misses + 1
                with suppress(ValueError):  # It is larger than the whole cache.
                    self._known[group, options_key] = known
            expansions += known
        report.caches.append(("layouts", len(groups) - misses, misses))
        return expansions

    def _for_new_sizes(self, sizes: tuple[Size, ...], options: Json) -> list[Expansion]:
        metadata = [self._family.metadata(self._stock, size, options) for size in sizes]
        images = self._processor.process(sizes, metadata, options)
        return [expansion_of(one, self._processor, self._family.tested) for one in images]


def expansion_of(item: Processed, processor: LightProcessor, may_splice: bool) -> Expansion:
    count = min(len(update.content.full) for update in item.updates)
    for content in (update.content for update in item.updates):
        if content.is_embed and not content.is_embed(content.full).any():
            raise StepAside("odd_file")  # So thin that the processor has no pixel left.
    if not (may_splice and (plain := processor.plain_replacement(item))):
        return Expansion(item, count, None)
    old, new, is_embed = plain
    return Expansion(item, count, Replacement(pack(old), pack(new), is_embed))


def check_fit(items: list[Expansion], most_tokens: float, context: int) -> None:
    """Refuses media that cannot fit. So does vLLM, but only after all the pixel work."""
    if (count := sum([one.token_count for one in items])) > most_tokens:
        raise RequestError(
            f"The images, clips and sounds take {count} tokens, and the model's maximum context "
            f"length is {context}. Send fewer or smaller ones.",
            reason=Reason.LIMIT_EXCEEDED,
        )


def bytes_of(expansions: list[Expansion]) -> int:
    return sum(_ENTRY_BYTES + _TOKEN_BYTES * one.token_count for one in expansions)
