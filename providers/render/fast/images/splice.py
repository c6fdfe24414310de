"""Replaces each image's placeholder in packed IDs, where vLLM would do so in a list."""

from vllm.inputs import mm_input
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

from .....core.packed_ids import PackedIds
from .....core.requests import Json
from .expansions import Expansion

FOLLOWS = {
    "image_layout": [
        "vllm.multimodal.processing.processor:BaseMultiModalProcessor.apply",
        "vllm.multimodal.processing.processor:BaseMultiModalProcessor._maybe_apply_prompt_updates",
        "vllm.multimodal.processing.processor:BaseMultiModalProcessor._apply_prompt_updates",
        "vllm.multimodal.processing.processor:BaseMultiModalProcessor._apply_token_matches_with_placeholders",
        "vllm.multimodal.processing.processor:_plan_prompt_updates_with",
        "vllm.renderers.base:BaseRenderer._process_singleton",
        "vllm.renderers.base:BaseRenderer._truncate_expanded_prompt",
    ],
}


def splice(ids: bytes, images: list[Expansion], hashes: list[str]) -> Json | None:
    """An engine's input. None unless each image has a plain replacement that is found."""
    pieces, spans, copied, length = list[bytes](), [], 0, 0
    for image in images:
        change = image.replacement
        if change is None or (at := _find(ids, change.old, copied)) < 0:
            return None
        pieces += ids[copied:at], change.new
        offset, copied = length + (at - copied) // 4, at + len(change.old)
        spans.append(PlaceholderRange(offset, image.token_count, change.is_embed))
        length = offset + image.token_count
    return mm_input(
        prompt_token_ids=PackedIds(b"".join([*pieces, ids[copied:]])),
        mm_kwargs=MultiModalKwargsItems({"image": [image.processed.item for image in images]}),
        mm_hashes={"image": hashes},
        mm_placeholders={"image": spans},
    )


def _find(ids: bytes, wanted: bytes, start: int) -> int:
    at = ids.find(wanted, start)
    while at > 0 and at % 4:  # It begins inside an ID.
        at = ids.find(wanted, at + 1)
    return at
