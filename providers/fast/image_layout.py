"""The `image_layout` fast path: vLLM's hashing and prompt updates, without its pixel work."""

import copy
from contextlib import suppress
from typing import Any

import torch
from cachetools import LRUCache
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
)
from vllm.multimodal.media import MediaWithBytes
from vllm.multimodal.processing import ProcessorInputs
from vllm.multimodal.processing.processor import MultiModalProcessingResult
from vllm.renderers import BaseRenderer

from ...core.errors import Reason, RequestError
from ...core.requests import Json
from ..run import CURRENT, Run, StepAside
from .image_families import family_of
from .image_header import PixellessImage, decoded, is_pixelless

_SMALL = MultiModalBatchedField(keep_on_cpu=True)
Layout = tuple[MultiModalKwargsItems, Json]


class ImageLayout:
    def __init__(self, stock: BaseRenderer, cache_bytes: int) -> None:
        processor = stock.mm_processor
        if processor is None or not processor.info.allowed_mm_limits.get("image"):
            raise StepAside("the model takes no images")
        self.family = family_of(processor.info)
        self._stock, self._processor = stock, processor
        self._layouts = LRUCache[object, Layout](cache_bytes // 2, _bytes_of)
        self._uuid_sizes = LRUCache[int, tuple[int, int]](cache_bytes // 400 + 1)
        self._pixelless = copy.copy(stock)
        self._pixelless.mm_processor = copy.copy(processor)
        self._pixelless.mm_processor._cached_apply_hf_processor = self._without_pixels

    def process(self, run: Run, prompt: list[int], media: Json, **kwargs: Any) -> Any:
        """Takes the place of `BaseRenderer._process_multimodal`."""
        images = media.get("image")
        if isinstance(images, list) and all(item is None or is_pixelless(item) for item in images):
            try:
                return self._lay_out(run, prompt, media, kwargs)
            except RequestError:
                raise
            except Exception as error:
                reason = str(error) if isinstance(error, StepAside) else "processor"
                run.stepped_aside("image_layout", reason)
            media = media | {"image": [decoded(image) for image in images]}
        return self._stock._process_multimodal(prompt, media, **kwargs)

    def _lay_out(self, run: Run, prompt: list[int], media: Json, kwargs: Json) -> Any:
        if len(media) > 1:
            raise StepAside("other_media")
        for key, value in (kwargs["mm_processor_kwargs"] or {}).items():
            if type(value) is not self.family.options.get(key) or (
                type(value) is int and value < 1
            ):
                raise StepAside("options")
        doubt = next((item.doubt for item in media["image"] if item is not None and item.doubt), "")
        if not doubt:
            media = {"image": self._as_first_seen(run, media["image"], kwargs)}
        result = self._pixelless._process_multimodal(list(prompt), media, **kwargs)
        self._refuse_hopeless(result, margin=1.25 if doubt else 1)
        if doubt:
            raise StepAside(doubt)
        if run.payload == "tensors" or (run.payload == "metadata" and not self.family.tested):
            raise StepAside("tensors")
        run.used("image_layout")
        return result

    def _as_first_seen(self, run: Run, images: list[Any], kwargs: Json) -> list[Any]:
        """In vLLM's cache a uuid stands for the first image that had it, even if sent with none."""
        images = list(images)
        for index, uuid in enumerate((kwargs["mm_uuids"] or {}).get("image", ())):
            if uuid is not None:
                run.has_uuids = True
                key = hash((uuid, repr((kwargs["mm_processor_kwargs"], kwargs["media_io_kwargs"]))))
                if images[index] is not None:
                    self._uuid_sizes.setdefault(key, images[index].size)
                if size := self._uuid_sizes.get(key):
                    images[index] = MediaWithBytes(PixellessImage(size, None), b"")
        if None in images:
            raise StepAside("no_image")
        return images

    def _refuse_hopeless(self, result: Json, margin: float) -> None:
        """vLLM refuses these too, as it never cuts a span, but only after all the pixel work."""
        size = sum(span.length for span in result["mm_placeholders"]["image"])
        limit = self._stock.model_config.max_model_len
        if size > margin * limit:
            raise RequestError(
                f"The images take {size} tokens, and the model's maximum context length is "
                f"{limit}. Send fewer or smaller images.",
                reason=Reason.LIMIT_EXCEEDED,
            )

    def _without_pixels(self, inputs: ProcessorInputs, _timing: object) -> Any:
        images = inputs.mm_data_items["image"]
        sizes = tuple(map(images.get_image_size, range(len(images))))
        # All the sizes together: in some families one image's layout depends on the others.
        key = (sizes, *inputs.hf_processor_mm_kwargs.items())
        hit = key in self._layouts
        CURRENT.get().report.caches.append(("layouts", int(hit), int(not hit)))
        items, updates = self._layouts[key] if hit else self._new_layout(key, inputs)
        return MultiModalProcessingResult(
            prompt_ids=self._processor._postprocess_prompt(inputs.prompt),
            kwargs=items,
            hashes=self._hashes(inputs),
            prompt_updates=updates,
        )

    def _hashes(self, inputs: ProcessorInputs) -> dict[str, list[str]]:
        images = inputs.mm_data_items["image"].get_all()
        # In some other families a hash also depends on the number of images.
        plain = self.family.tested and not (
            inputs.hf_processor_mm_kwargs or CURRENT.get().has_uuids
        )
        if plain and all(image.plain_hash for image in images):
            return {"image": [image.plain_hash for image in images]}
        hashes = self._processor._get_mm_hashes(inputs)
        for image, image_hash in zip(images, hashes["image"], strict=True) if plain else ():
            image.plain_hash = image_hash
        return hashes

    def _new_layout(self, key: tuple[Any, ...], inputs: ProcessorInputs) -> Layout:
        processor, options = self._processor, inputs.hf_processor_mm_kwargs
        rows = [self.family.metadata(processor.info, w, h, options) for w, h in key[0]]
        items = MultiModalKwargsItems({"image": list(map(_item, rows))})
        layout = items, processor._get_mm_prompt_updates(inputs.mm_data_items, options, items)
        with suppress(ValueError):  # It is larger than the whole cache.
            self._layouts[key] = layout
        return layout


def _item(metadata: Json) -> MultiModalKwargsItem:
    return MultiModalKwargsItem(
        {key: MultiModalFieldElem(torch.tensor(value), _SMALL) for key, value in metadata.items()}
    )


def _bytes_of(layout: Layout) -> int:
    updates = (update for choices in layout[1]["image"] for update in choices)
    return sum(2000 + 8 * len(update.content.full) for update in updates)
