"""Turns a prompt's features into the engine's image inputs, from tensors or from files."""

import torch
from cachetools import LRUCache
from PIL import Image
from vllm.entrypoints.generate.base.protocol import validate_request_mm_kwargs
from vllm.inputs import mm_input
from vllm.multimodal.inputs import MultiModalKwargsItem, MultiModalKwargsItems, PlaceholderRange
from vllm.multimodal.media.connector import merge_media_io_kwargs
from vllm.renderers import BaseRenderer
from vllm.v1.serial_utils import MsgpackDecoder

from ...core.errors import RequestError
from ...core.generation import GenerationRequest, ImageInput
from ...core.limits import past_limit
from ...core.requests import Json
from ..media.image_files import pixel_count
from ..upstream.generation import find_image_spans, process_images
from ..upstream.image_hashes import is_processed
from ..upstream.image_loader import image_loader
from .tensor_rules import TensorRules

_SAMPLE_SIZES = ((64, 64), (700, 190), (500, 900))


class Images:
    """Not for use from two threads at once."""

    def __init__(self, renderer: BaseRenderer, trust_options: bool, most_pixels: int) -> None:
        self._renderer, self._processor = renderer, renderer.mm_processor
        self._trust_options, self._most_pixels = trust_options, most_pixels
        self._decoder = MsgpackDecoder(t=MultiModalKwargsItem)
        self._embeddings_by_hash = LRUCache[str, int](1 << 16)
        self._placeholder_ids: set[int] = set()
        samples = []
        for size in _SAMPLE_SIZES:
            blank = Image.new("RGB", size)
            result = process_images(renderer, [blank], [None], {}, {}, cached=False)
            content = result.prompt_updates["image"][0][0].content
            ids = torch.tensor(content.full)
            embedded = ids[content.is_embed(content.full)] if content.is_embed else ids
            self._placeholder_ids.update(embedded.tolist())
            samples.append((result.kwargs["image"][0], len(embedded)))
        vision = vars(renderer.model_config.hf_config).get("vision_config")
        self._rules = TensorRules(samples, getattr(vision, "spatial_merge_size", 1))

    def engine_input(self, request: GenerationRequest) -> Json:
        images = request.images
        self._processor.info.validate_num_items("image", len(images))
        if all(image.tensors for image in images):
            items = [self._from_tensors(image, request.token_ids) for image in images]
        else:
            items = self._from_sources(request)
        for image, item in zip(images, items, strict=True):
            # The engine would take the embeddings that it cached under this hash.
            if (
                self._embeddings_by_hash.setdefault(image.hash, image.embeddings)
                != image.embeddings
            ):
                raise image.error("has the hash of an image of another size")
            for element in item.values():
                element.skip_mm_cache = True
        return mm_input(
            prompt_token_ids=request.token_ids,
            mm_kwargs=MultiModalKwargsItems({"image": items}),
            mm_hashes={"image": [image.hash for image in images]},
            mm_placeholders={"image": list(map(_range, images))},
            cache_salt=request.cache_salt,
        )

    def _from_tensors(self, image: ImageInput, token_ids: list[int]) -> MultiModalKwargsItem:
        span = token_ids[image.offset : image.offset + image.length]
        mask = image.is_embed or [True] * image.length
        if (
            not {token for token, used in zip(span, mask, strict=True) if used}
            <= self._placeholder_ids
        ):
            raise image.error("has a span that is not on this model's placeholder tokens")
        try:
            item = self._decoder.decode(image.tensors)
        except Exception as error:
            raise image.error(f"has tensors that cannot be decoded: {error}") from None
        if fault := self._rules.fault(item, image.embeddings):
            raise image.error(f"has wrong tensors: {fault}")
        return item

    def _from_sources(self, request: GenerationRequest) -> list[MultiModalKwargsItem]:
        if not all(image.source for image in request.images):
            raise RequestError(
                "Give every feature tensors, or every one its source.", "prompt.features"
            )
        validate_request_mm_kwargs(
            mm_processor_kwargs=request.mm_processor_kwargs,
            media_io_kwargs=request.media_io_kwargs,
            trust_request_mm_kwargs=self._trust_options,
        )
        defaults = self._renderer.model_config.multimodal_config.media_io_kwargs
        media_options = merge_media_io_kwargs(defaults, request.media_io_kwargs) or {}
        for image in request.images:
            if (pixels := pixel_count(image.source)) > self._most_pixels:
                what = f"An image has {pixels} pixels, and the limit is {self._most_pixels}"
                raise past_limit(what, "--max-decoded-pixels", "prompt.features")
        loader = image_loader(media_options)
        result = process_images(
            self._renderer,
            [
                None if self._is_known(image) else loader.load_bytes(image.source)
                for image in request.images
            ],
            [image.uuid for image in request.images],
            request.mm_processor_kwargs,
            media_options,
            cached=True,
        )
        spans = find_image_spans(self._renderer, request.token_ids, result)
        for index, image in enumerate(request.images):
            # An older sidecar gives a uuid only as a hash.
            if image.hash != result.hashes["image"][index] and not image.hash.startswith("uuid:"):
                raise image.error("has a hash that is not that of its source")
            if index >= len(spans) or spans[index] != _range(image):
                raise image.error("has a span that is not that of its source")
        return list(result.kwargs["image"])

    def _is_known(self, image: ImageInput) -> bool:
        return image.uuid is not None and is_processed(self._renderer, image.hash)


def _range(image: ImageInput) -> PlaceholderRange:
    mask = torch.tensor(image.is_embed) if image.is_embed else None
    return PlaceholderRange(offset=image.offset, length=image.length, is_embed=mask)
