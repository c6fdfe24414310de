"""vLLM's media processor with its pixel work left out."""

import copy
from collections.abc import Callable

import torch
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
)
from vllm.multimodal.processing import BaseMultiModalProcessor, ProcessorInputs
from vllm.multimodal.processing.processor import MultiModalProcessingResult
from vllm.renderers import BaseRenderer

from ...core.requests import Json

Layout = tuple[MultiModalKwargsItems, Json]
"""The images' small tensors, and the changes that they make to a prompt."""
Hashes = dict[str, list[str]]
_ON_CPU = MultiModalBatchedField(keep_on_cpu=True)


def without_pixel_work(
    stock: BaseRenderer, describe: Callable[[ProcessorInputs], tuple[Layout, Hashes]]
) -> BaseRenderer:
    """A copy of the renderer that calls `describe` in place of transformers' processor."""
    processor = stock.mm_processor
    if not hasattr(processor, "_cached_apply_hf_processor"):
        raise AttributeError("vLLM's processor has no _cached_apply_hf_processor to replace")

    def process(inputs: ProcessorInputs, _timing: object) -> MultiModalProcessingResult:
        (items, updates), hashes = describe(inputs)
        return MultiModalProcessingResult(
            prompt_ids=processor._postprocess_prompt(inputs.prompt),
            kwargs=items,
            hashes=hashes,
            prompt_updates=updates,
        )

    renderer = copy.copy(stock)
    renderer.mm_processor = copy.copy(processor)
    renderer.mm_processor._cached_apply_hf_processor = process
    return renderer


def layout_from_metadata(
    processor: BaseMultiModalProcessor, inputs: ProcessorInputs, metadata: list[Json]
) -> Layout:
    """`metadata` has, for each image, the processor's outputs other than pixels."""
    items = MultiModalKwargsItems({"image": list(map(_item, metadata))})
    options = inputs.hf_processor_mm_kwargs
    return items, processor._get_mm_prompt_updates(inputs.mm_data_items, options, items)


def media_hashes(processor: BaseMultiModalProcessor, inputs: ProcessorInputs) -> Hashes:
    return processor._get_mm_hashes(inputs)


def _item(metadata: Json) -> MultiModalKwargsItem:
    return MultiModalKwargsItem(
        {key: MultiModalFieldElem(torch.tensor(value), _ON_CPU) for key, value in metadata.items()}
    )
