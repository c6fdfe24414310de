"""The `image_layout` fast path: vLLM's hashing and prompt updates, without its pixel work."""

from contextlib import suppress
from time import time
from typing import Any

from cachetools import LRUCache
from vllm.multimodal.media import ImageMediaIO, MediaWithBytes
from vllm.multimodal.processing import ProcessorInputs
from vllm.renderers import BaseRenderer, TokenizeParams

from ....core.errors import Reason, RequestError
from ....core.fast_paths import StepAside
from ....core.requests import Json, Payload
from ....core.results import Report
from ....core.settings import Limits
from ...media.image_header import HeaderImageIO
from ...upstream.image_families import family_of
from ...upstream.image_processor import (
    Hashes,
    Layout,
    layout_from_metadata,
    media_hashes,
    without_pixel_work,
)
from ...upstream.pixelless_image import PixellessImage, decoded, is_pixelless

# A file that has to be decoded may turn out to lie on its side, and then takes other tokens.
_MARGIN_FOR_UNREAD_FILES = 1.25


class ImageLayout:
    def __init__(self, stock: BaseRenderer, limits: Limits, cache_bytes: int) -> None:
        processor = stock.mm_processor
        if processor is None or not processor.info.allowed_mm_limits.get("image"):
            raise StepAside("the model takes no images")
        self.family = family_of(processor.info)
        self._processor, self._limits = processor, limits
        self._renderer = without_pixel_work(stock, self._describe)
        self._layouts = LRUCache[object, Layout](cache_bytes // 2, _bytes_of)
        self._layouts_made = 0
        self._uuid_sizes = LRUCache[int, tuple[int, int]](cache_bytes // 400 + 1)

    def header_reader(self, loader: ImageMediaIO) -> HeaderImageIO:
        return HeaderImageIO(loader, self._limits.max_image_pixels)

    def lay_out(
        self, prompt: Json, params: TokenizeParams, payload: Payload, report: Report
    ) -> Json | None:
        """None for a prompt that has no images from `header_reader`."""
        media = prompt["multi_modal_data"]
        images = media.get("image")
        if not (type(images) is list and all(i is None or is_pixelless(i) for i in images)):
            return None
        if len(media) > 1:
            raise StepAside("other_media")
        self._check_options(prompt.get("mm_processor_kwargs") or {})
        if reasons := [i.decode_reason for i in images if i is not None and i.decode_reason]:
            if None not in images:
                self._refuse_if_too_long(
                    self._process(prompt, images, None, report), _MARGIN_FOR_UNREAD_FILES
                )
            raise StepAside(reasons[0])
        engine_input = self._process(prompt, self._as_first_seen(prompt, images), params, report)
        self._refuse_if_too_long(engine_input, 1)
        if payload == "tensors" or (payload == "metadata" and not self.family.tested):
            raise StepAside("tensors")
        return engine_input

    def with_pixels(self, prompt: Json) -> Json:
        """The prompt as it would be without `header_reader`."""
        media = prompt["multi_modal_data"]
        if type(images := media.get("image")) is not list:
            return prompt
        return prompt | {"multi_modal_data": media | {"image": list(map(decoded, images))}}

    def _check_options(self, options: Json) -> None:
        for key, value in options.items():
            if type(value) is not self.family.options.get(key):
                raise StepAside("options")
            if type(value) is int and value < 1:
                raise StepAside("options")

    def _as_first_seen(self, prompt: Json, images: list[Any]) -> list[Any]:
        """In vLLM's cache a uuid stands for the first image that had it, even if sent with none."""
        images = list(images)
        for index, uuid in enumerate((prompt.get("multi_modal_uuids") or {}).get("image", ())):
            if uuid is not None:
                options = prompt.get("mm_processor_kwargs"), prompt.get("media_io_kwargs")
                key = hash((uuid, repr(options)))
                if images[index] is not None:
                    self._uuid_sizes.setdefault(key, images[index].size)
                if size := self._uuid_sizes.get(key):
                    images[index] = MediaWithBytes(PixellessImage(size, None), b"")
        if None in images:
            raise StepAside("no_image")
        return images

    def _process(
        self, prompt: Json, images: list[Any], params: TokenizeParams | None, report: Report
    ) -> Json:
        own = {
            "prompt_token_ids": list(prompt["prompt_token_ids"]),  # Some models change the list.
            "multi_modal_data": {"image": images},
        }
        made_before = self._layouts_made
        engine_input = self._renderer.process_for_engine(
            prompt | own, time(), skip_mm_cache=True, tok_params=params
        )
        missed = self._layouts_made > made_before
        report.caches.append(("layouts", int(not missed), int(missed)))
        return engine_input

    def _refuse_if_too_long(self, engine_input: Json, margin: float) -> None:
        """vLLM refuses these too, as it never cuts a span, but only after all the pixel work."""
        size = sum(span.length for span in engine_input["mm_placeholders"]["image"])
        limit = self._renderer.model_config.max_model_len
        if size > margin * limit:
            raise RequestError(
                f"The images take {size} tokens, and the model's maximum context length is "
                f"{limit}. Send fewer or smaller images.",
                reason=Reason.LIMIT_EXCEEDED,
            )

    def _describe(self, inputs: ProcessorInputs) -> tuple[Layout, Hashes]:
        images, options = inputs.mm_data_items["image"], inputs.hf_processor_mm_kwargs
        sizes = tuple(map(images.get_image_size, range(len(images))))
        # All the sizes together: in some families one image's layout depends on the others.
        key = (sizes, *options.items())
        if (layout := self._layouts.get(key)) is None:
            metadata = [self.family.metadata(self._processor.info, w, h, options) for w, h in sizes]
            layout = layout_from_metadata(self._processor, inputs, metadata)
            self._layouts_made += 1
            with suppress(ValueError):  # It is larger than the whole cache.
                self._layouts[key] = layout
        return layout, self._hashes(inputs)

    def _hashes(self, inputs: ProcessorInputs) -> Hashes:
        images = inputs.mm_data_items["image"].get_all()
        uuids = (inputs.mm_uuid_items or {}).get("image") or ()
        # In some other families a hash also depends on the number of images.
        plain = (
            self.family.tested
            and not inputs.hf_processor_mm_kwargs
            and all(uuid is None for uuid in uuids)
        )
        if plain and all(image.plain_hash for image in images):
            return {"image": [image.plain_hash for image in images]}
        hashes = media_hashes(self._processor, inputs)
        if plain:
            for image, image_hash in zip(images, hashes["image"], strict=True):
                image.plain_hash = image_hash
        return hashes


def _bytes_of(layout: Layout) -> int:
    updates = (update for choices in layout[1]["image"] for update in choices)
    return sum(2000 + 8 * len(update.content.full) for update in updates)
