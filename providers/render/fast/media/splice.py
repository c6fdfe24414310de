"""Replaces each item's placeholder in packed IDs, where vLLM would do so in a list."""

from operator import itemgetter

from vllm.inputs import mm_input
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

from .....core.packed_ids import PackedIds
from .....core.requests import Json
from .expansions import Expansion

FOLLOWS = {
    "layout": [
        "vllm.multimodal.processing.processor:BaseMultiModalProcessor.apply",
        "vllm.multimodal.processing.processor:BaseMultiModalProcessor._maybe_apply_prompt_updates",
        "vllm.multimodal.processing.processor:BaseMultiModalProcessor._apply_prompt_updates",
        "vllm.multimodal.processing.processor:BaseMultiModalProcessor._apply_token_matches_with_placeholders",
        "vllm.multimodal.processing.processor:_plan_prompt_updates_with",
        "vllm.renderers.base:BaseRenderer._process_singleton",
        "vllm.renderers.base:BaseRenderer._truncate_expanded_prompt",
    ],
}


def splice(
    ids: bytes, items: dict[str, list[Expansion]], hashes: dict[str, list[str]]
) -> Json | None:
    """An engine's input. None unless each item has a plain replacement that is found."""
    places = []
    for modality, some in items.items():
        searched = 0
        for change in [one.replacement for one in some]:
            if change is None or (at := _find(ids, change.old, searched)) < 0:
                return None
            places.append((at, modality, change))
            searched = at + len(change.old)
    pieces, copied, length = list[bytes](), 0, 0
    spans: dict[str, list[PlaceholderRange]] = {modality: [] for modality in items}
    for at, modality, change in sorted(places, key=itemgetter(0)):
        if at < copied:  # Two modalities have one placeholder.
            return None
        pieces += ids[copied:at], change.new
        offset, copied = length + (at - copied) // 4, at + len(change.old)
        spans[modality].append(PlaceholderRange(offset, len(change.new) // 4, change.is_embed))
        length = offset + len(change.new) // 4
    tensors = {modality: [one.processed.item for one in some] for modality, some in items.items()}
    return mm_input(
        prompt_token_ids=PackedIds(b"".join([*pieces, ids[copied:]])),
        mm_kwargs=MultiModalKwargsItems(tensors),
        mm_hashes=hashes,
        mm_placeholders=spans,
    )


def _find(ids: bytes, wanted: bytes, start: int) -> int:
    at = ids.find(wanted, start)
    while at > 0 and at % 4:  # It begins inside an ID.
        at = ids.find(wanted, at + 1)
    return at
