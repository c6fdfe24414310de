"""Turns a prompt's features into the engine's image inputs, from tensors or from files."""

import hashlib
from typing import Any

import torch
from PIL import Image
from vllm.inputs import mm_input
from vllm.multimodal.inputs import (
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    PlaceholderRange,
    VisionChunkImage,
)
from vllm.multimodal.media import MediaWithBytes
from vllm.multimodal.media.connector import merge_media_io_kwargs
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.v1.serial_utils import MsgpackDecoder

from ...core.errors import RequestError
from ...core.generation import GenerationRequest, ImageInput
from ...core.limits import past_limit
from ...core.requests import Json
from ..media.image_files import pixel_count
from ..upstream.generation.requests import check_media_options, find_image_spans, process_images
from ..upstream.media.image_loader import image_loader
from ..upstream.media.media_hashes import hashes_of_uuids, is_processed
from .embedding_names import EmbeddingNames
from .tensor_rules import TensorRules

_SAMPLE_SIZES = ((64, 64), (700, 190), (500, 900))


class Images:
    """Not for use from two threads at once."""

    def __init__(self, online: OnlineRenderer, modality: str, most_pixels: int) -> None:
        """`modality` is the model's own name for its images."""
        renderer = online.renderer
        self._renderer, self._processor, self._modality = renderer, renderer.mm_processor, modality
        self._online, self._most_pixels = online, most_pixels
        self._decoder = MsgpackDecoder(t=MultiModalKwargsItem)
        self._names = EmbeddingNames(renderer.config.ec_transfer_config is not None)
        self._placeholder_ids: set[int] = set()
        samples = []
        for size in _SAMPLE_SIZES:
            blank = self._as_item(MediaWithBytes(Image.new("RGB", size), b""))
            result = process_images(renderer, modality, [blank], [None], {}, {}, cached=False)
            content = result.prompt_updates[modality][0][0].content
            ids = torch.tensor(content.full)
            embedded = ids[content.is_embed(content.full)] if content.is_embed else ids
            self._placeholder_ids.update(embedded.tolist())
            samples.append((result.kwargs[modality][0], len(embedded)))
        vision = vars(renderer.model_config.hf_config).get("vision_config")
        merged = getattr(vision, "merge_kernel_size", None) or [
            getattr(vision, "spatial_merge_size", 1)
        ]
        self._rules = TensorRules(samples, merged[0])

    def engine_input(self, request: GenerationRequest) -> Json:
        images, modality = request.images, self._modality
        for image in images:
            if image.modality != modality:
                raise image.error(
                    f"is {image.modality!r}, and this model's images are {modality!r}"
                )
        self._processor.info.validate_num_items(modality, len(images))
        if all(image.tensors for image in images):
            items = [self._from_tensors(image, request.token_ids) for image in images]
        else:
            items = self._from_sources(request)
        for element in (element for item in items for element in item.values()):
            element.skip_mm_cache = True
        return mm_input(
            prompt_token_ids=request.token_ids,
            mm_kwargs=MultiModalKwargsItems({modality: items}),
            mm_hashes={modality: list(map(self._names.name_for, images, items))},
            mm_placeholders={modality: list(map(_range, images))},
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
        check_media_options(self._online, request.mm_processor_kwargs, request.media_io_kwargs)
        defaults = self._renderer.model_config.multimodal_config.media_io_kwargs
        media_options = merge_media_io_kwargs(defaults, request.media_io_kwargs) or {}
        for image in request.images:
            if (pixels := pixel_count(image.source)) > self._most_pixels:
                what = f"An image has {pixels} pixels, and the limit is {self._most_pixels}"
                raise past_limit(what, "--max-decoded-pixels", "prompt.features")
        options, modality = (request.mm_processor_kwargs, media_options), self._modality
        claimed = {modality: [image.uuid for image in request.images]}
        # The processor's cache serves all salts, so it gets uuids of ours, which name the files.
        own = {modality: [_own_uuid(image, request.cache_salt) for image in request.images]}
        cache_keys = hashes_of_uuids(self._processor, own, *options)[modality]
        loader = image_loader(media_options)
        items = [
            None
            if image.uuid is not None and is_processed(self._renderer, key)
            else self._as_item(loader.load_bytes(image.source))
            for image, key in zip(request.images, cache_keys, strict=True)
        ]
        result = process_images(self._renderer, modality, items, own[modality], *options, True)
        of_uuids = hashes_of_uuids(self._processor, claimed, *options)[modality]
        spans = find_image_spans(self._renderer, modality, request.token_ids, result)
        for index, image in enumerate(request.images):
            if image.hash != (result.hashes[modality] if image.uuid is None else of_uuids)[index]:
                raise image.error("has a hash that is not that of its source, or of its uuid")
            if index >= len(spans) or spans[index] != _range(image):
                raise image.error("has a span that is not that of its source")
        return list(result.kwargs[modality])

    def _as_item(self, image: MediaWithBytes) -> Any:
        """As vLLM's message parser hands it to this model's processor."""
        if self._modality == "image":
            return image
        return VisionChunkImage(type="image", image=image.media, uuid=None)


def _own_uuid(image: ImageInput, cache_salt: str | None) -> str | None:
    if image.uuid is None:
        return None
    return hashlib.sha256(repr(cache_salt).encode() + image.source).hexdigest()


def _range(image: ImageInput) -> PlaceholderRange:
    mask = torch.tensor(image.is_embed) if image.is_embed else None
    return PlaceholderRange(offset=image.offset, length=image.length, is_embed=mask)
