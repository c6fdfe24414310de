"""vLLM's hashes of images, apart from their processing, and its cache by those."""

from typing import Any

from vllm.multimodal.processing import BaseMultiModalProcessor, ProcessorInputs
from vllm.renderers import BaseRenderer

from ...core.requests import Json


def image_hashes(
    processor: BaseMultiModalProcessor,
    images: list[Any],
    uuids: list[str | None],
    options: Json | None,
    media_options: Json | None,
) -> list[str]:
    """An image that has a uuid may be None."""
    inputs = ProcessorInputs(
        [],
        processor.info.parse_mm_data({"image": images}, validate=False),
        {"image": uuids},
        hf_processor_mm_kwargs=options or {},
        media_io_kwargs=media_options or {},
    )
    return processor._get_mm_hashes(inputs)["image"]


def is_processed(renderer: BaseRenderer, image_hash: str) -> bool:
    """If so, the processor needs only the image's uuid."""
    cache = renderer._mm_processor_only_cache
    return cache is not None and cache.is_cached_item(image_hash)
