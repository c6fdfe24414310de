"""vLLM's media processor, with its work on pixels and spectrograms left out."""

import copy
from collections.abc import Sequence
from dataclasses import fields
from time import time
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import WhisperFeatureExtractor
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
)
from vllm.multimodal.processing import (
    BaseMultiModalProcessor,
    InputProcessingContext,
    ProcessorInputs,
    TimingContext,
)
from vllm.multimodal.processing.processor import MultiModalProcessingResult, UpdateMode
from vllm.renderers import BaseRenderer, TokenizeParams
from vllm.utils.jsontree import json_map_leaves

from ....core.requests import Json
from ..copies import shallow_copy
from .pixelless_image import PixellessImage

FOLLOWS = {
    "layout": [
        "vllm.multimodal.processing.processor:BaseMultiModalProcessor._cached_apply_hf_processor",
        "vllm.renderers.base:BaseRenderer._process_multimodal",
    ],
    "audio_layout": [
        "transformers.models.whisper.feature_extraction_whisper:WhisperFeatureExtractor",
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
_STEPS_ON_ALL_ITEMS = {
    "apply",
    "_cached_apply_hf_processor",
    "_apply_hf_processor",
    "_get_mm_hashes",
}
_MOST_NUMBERS_KEPT = 1024


class Processed(NamedTuple):
    """What the processor makes of one item, less its pixels or its spectrogram."""

    item: MultiModalKwargsItem
    """Its small tensors."""
    updates: Sequence[Any]
    """The changes to a prompt of which one is made for it."""


class LightProcessor:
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
        kinds = type(processor).__mro__
        own_kinds = kinds[: kinds.index(BaseMultiModalProcessor)]
        self.treats_items_apart = not any(
            vars(kind).keys() & _STEPS_ON_ALL_ITEMS
            for kind in own_kinds
            if not kind.__module__.startswith("tokenside")
        )
        """Whether an item's layout and hash owe nothing to the others, as vLLM's cache needs."""
        self._light_processor = _in_light_context(processor)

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

    def process_alone(
        self, modality: str, item: Any, options: Json, media_options: Json, hashes: bool = True
    ) -> tuple[Processed, str]:
        """Runs the model's own processor on a loaded item. Also gives its hash, if `hashes`."""
        processor = self._light_processor
        inputs = ProcessorInputs(
            [],
            processor.info.parse_mm_data({modality: [item]}, validate=False),
            {modality: [None if hashes else ""]},
            hf_processor_mm_kwargs=options,
            media_io_kwargs=media_options,
        )
        made = processor._cached_apply_hf_processor(inputs, TimingContext(enabled=False))
        small = {key: one for key, one in made.kwargs[modality][0].items() if not _is_large(one)}
        updates = made.prompt_updates[modality][0]
        return Processed(MultiModalKwargsItem(small), updates), made.hashes[modality][0]

    def plain_replacement(self, item: Processed) -> tuple[list[int], list[int], Any] | None:
        """If all that vLLM does for the item is to replace some tokens: those, the new ones, and
        the mask of the new ones."""
        if not (self._applies_plainly and len(item.updates) == 1):
            return None
        (update,) = item.updates
        old, new, mask = update.target, update.content.full, update.content.is_embed
        if update.mode is not UpdateMode.REPLACE or not (type(old) is list and old and new):
            return None
        return old, new, mask and mask(new)

    def apply(
        self,
        prompt: Json,
        items: dict[str, list[Processed]],
        hashes: dict[str, list[str]],
        params: TokenizeParams,
    ) -> Json:
        """vLLM's own way from a prompt, whose IDs it may change, to an engine's input."""
        processor, moved_to = self._processor, self._processor._recompute_cached_prompt_update
        updates = {
            modality: [[moved_to(each, at) for each in one.updates] for at, one in enumerate(some)]
            for modality, some in items.items()
        }
        for modality in items.keys() - {"image"}:  # As if each had come as only its uuid.
            prompt["multi_modal_data"] = prompt["multi_modal_data"] | {
                modality: [None] * len(items[modality])
            }
            prompt["multi_modal_uuids"] = prompt["multi_modal_uuids"] | {modality: hashes[modality]}

        def give_processed(inputs: ProcessorInputs, _timing: object) -> MultiModalProcessingResult:
            tensors = {modality: [one.item for one in some] for modality, some in items.items()}
            return MultiModalProcessingResult(
                prompt_ids=processor._postprocess_prompt(inputs.prompt),
                kwargs=MultiModalKwargsItems(tensors),
                hashes=hashes,
                prompt_updates=updates,
            )

        self._renderer.mm_processor._cached_apply_hf_processor = give_processed
        return self._renderer.process_for_engine(
            prompt, time(), skip_mm_cache=True, tok_params=params
        )


def _item(metadata: Json) -> MultiModalKwargsItem:
    return MultiModalKwargsItem(
        {key: MultiModalFieldElem(torch.tensor(value), _ON_CPU) for key, value in metadata.items()}
    )


def _is_large(element: MultiModalFieldElem) -> bool:
    """Whether it holds pixels or a spectrogram, or stands for them."""
    if element.field.keep_on_cpu:  # A reply's `metadata` has all of those.
        return False
    parts = element.data if type(element.data) is list else [element.data]
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    return any(one.is_meta or one.numel() > _MOST_NUMBERS_KEPT for one in tensors)


def _has_no_data(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


class _LightContext(InputProcessingContext):
    def _postprocess_output(self, output: Any) -> Any:
        """vLLM would copy a tensor that has only a shape to the CPU."""
        stock = super()._postprocess_output
        return json_map_leaves(lambda one: one if _has_no_data(one) else stock(one), output)

    def call_hf_processor(self, hf_processor: Any, *arguments: Any, **options: Any) -> Any:
        """Whisper's feature extractor, which most audio models use, gives zeros here."""
        twin = shallow_copy(hf_processor)
        for name, part in vars(hf_processor).items():
            if type(part) is WhisperFeatureExtractor:
                vars(twin)[name] = _giving_zeros(part)
        return super().call_hf_processor(twin, *arguments, **options)


def _in_light_context(stock: BaseMultiModalProcessor) -> BaseMultiModalProcessor:
    processor, context = copy.copy(stock), stock.info.ctx
    given = {one.name: getattr(context, one.name) for one in fields(context) if one.init}
    processor.info = shallow_copy(stock.info)
    processor.info.ctx = _LightContext(**given)
    return processor


def _giving_zeros(extractor: Any) -> Any:
    twin, bands, hop = shallow_copy(extractor), extractor.feature_size, extractor.hop_length
    twin._torch_extract_fbank_features = lambda waves, *_: np.zeros(
        (len(waves), bands, waves.shape[-1] // hop), np.float32
    )
    return twin
