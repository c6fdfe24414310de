"""vLLM's media processor with its pixel work left out."""

import copy
from collections.abc import Sequence
from time import time
from typing import Any, NamedTuple

import torch
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
)
from vllm.multimodal.processing import BaseMultiModalProcessor, ProcessorInputs
from vllm.multimodal.processing.processor import MultiModalProcessingResult, UpdateMode
from vllm.renderers import BaseRenderer, TokenizeParams

from ....core.requests import Json
from .pixelless_image import PixellessImage

FOLLOWS = {
    "image_layout": [
        "vllm.multimodal.processing.processor:BaseMultiModalProcessor._cached_apply_hf_processor",
        "vllm.renderers.base:BaseRenderer._process_multimodal",
    ],
}

_ON_CPU = MultiModalBatchedField(keep_on_cpu=True)
_STEPS_OF_APPLYING = (
    "apply",
    "_postprocess_prompt",
    "_maybe_apply_prompt_updates",
    "_apply_prompt_updates",
    "_apply_token_matches_with_placeholders",
    "_recompute_cached_prompt_update",
)


class Processed(NamedTuple):
    """What the processor makes of one image, less its pixels."""

    item: MultiModalKwargsItem
    """Its small tensors."""
    updates: Sequence[Any]
    """The changes to a prompt of which one is made for it."""


class PixellessProcessor:
    def __init__(self, stock: BaseRenderer) -> None:
        processor = self._processor = stock.mm_processor
        if not hasattr(processor, "_cached_apply_hf_processor"):
            raise AttributeError("vLLM's processor has no _cached_apply_hf_processor to replace")
        self._renderer = copy.copy(stock)
        self._renderer.mm_processor = copy.copy(processor)
        self._applies_plainly = all(
            getattr(type(processor), name) is getattr(BaseMultiModalProcessor, name)
            for name in _STEPS_OF_APPLYING
        )

    def process(
        self, sizes: Sequence[tuple[int, int]], metadata: list[Json], options: Json
    ) -> list[Processed]:
        """`metadata` has, for each image, the processor's outputs other than pixels."""
        processor, items = self._processor, list(map(_item, metadata))
        images = [PixellessImage(size, None) for size in sizes]
        updates = processor._get_mm_prompt_updates(
            processor.info.parse_mm_data({"image": images}, validate=False),
            options,
            MultiModalKwargsItems({"image": items}),
        )
        return list(map(Processed, items, updates["image"]))

    def plain_replacement(self, image: Processed) -> tuple[list[int], list[int], Any] | None:
        """If all that vLLM does for the image is to replace some tokens: those, the new ones, and
        the mask of the new ones."""
        if not (self._applies_plainly and len(image.updates) == 1):
            return None
        (update,) = image.updates
        old, new, mask = update.target, update.content.full, update.content.is_embed
        if update.mode is not UpdateMode.REPLACE or not (type(old) is list and old and new):
            return None
        return old, new, mask and mask(new)

    def apply(
        self, prompt: Json, images: list[Processed], hashes: list[str], params: TokenizeParams
    ) -> Json:
        """vLLM's own way from a prompt, whose IDs it may change, to an engine's input."""
        processor = self._processor
        updates = [
            [processor._recompute_cached_prompt_update(update, index) for update in image.updates]
            for index, image in enumerate(images)
        ]

        def give_processed(inputs: ProcessorInputs, _timing: object) -> MultiModalProcessingResult:
            return MultiModalProcessingResult(
                prompt_ids=processor._postprocess_prompt(inputs.prompt),
                kwargs=MultiModalKwargsItems({"image": [image.item for image in images]}),
                hashes={"image": hashes},
                prompt_updates={"image": updates},
            )

        self._renderer.mm_processor._cached_apply_hf_processor = give_processed
        return self._renderer.process_for_engine(
            prompt, time(), skip_mm_cache=True, tok_params=params
        )


def _item(metadata: Json) -> MultiModalKwargsItem:
    return MultiModalKwargsItem(
        {key: MultiModalFieldElem(torch.tensor(value), _ON_CPU) for key, value in metadata.items()}
    )
