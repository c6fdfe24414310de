"""vLLM's hashes of media, apart from their processing, and its cache by those hashes."""

from typing import Any

from vllm.multimodal.processing import BaseMultiModalProcessor, ProcessorInputs
from vllm.renderers import BaseRenderer

from ....core.requests import Json
from ..followed.known_code import require_known
from ..version import at_least

FOLLOWS = {
    "hash_model": [
        "vllm.multimodal.processing.processor:BaseMultiModalProcessor._get_mm_hashes",
        "vllm.multimodal.processing.processor:BaseMultiModalProcessor._get_base_mm_hashes",
    ],
}


def media_hashes(
    processor: BaseMultiModalProcessor,
    items: dict[str, list[Any]],
    uuids: dict[str, list[Any]],
    options: Json | None,
    media_options: Json | None,
) -> dict[str, list[str]]:
    """Everything is by modality. An item that has a uuid may be None."""
    inputs = ProcessorInputs(
        [],
        processor.info.parse_mm_data(items, validate=False),
        uuids,
        hf_processor_mm_kwargs=options or {},
        media_io_kwargs=media_options or {},
    )
    return processor._get_mm_hashes(inputs)


def hashes_of_uuids(
    processor: BaseMultiModalProcessor,
    uuids: dict[str, list[Any]],
    options: Json | None,
    media_options: Json | None,
) -> dict[str, list[str]]:
    """A place without a uuid gets a hash that means nothing.

    Those places must still be given, since some models hash an item's index or the items' number.
    """
    filled = {key: ["" if one is None else one for one in some] for key, some in uuids.items()}
    no_items = {key: [None] * len(some) for key, some in uuids.items()}
    return media_hashes(processor, no_items, filled, options, media_options)


def is_processed(renderer: BaseRenderer, item_hash: str) -> bool:
    """Whether the processor has the item's result, and so needs only its uuid."""
    cache = renderer._mm_processor_only_cache
    return cache is not None and cache.is_cached_item(item_hash)


def hash_media_as(processor: BaseMultiModalProcessor, model: str) -> None:
    """Makes this processor's hashes cover `model` in place of the string that it was loaded by."""
    require_known("hash_model")
    method = "_get_base_mm_hashes" if at_least(0, 35) else "_get_mm_hashes"
    algorithm = processor.info.ctx.get_mm_config().mm_hasher_algorithm

    def hashes(_processor: object, inputs: Any) -> Any:
        return inputs.get_mm_hashes(model, algorithm)

    # Last before the base class, so that a model's own additions to a hash still apply.
    renamed = type("RenamedHashes", (BaseMultiModalProcessor,), {method: hashes})
    processor.__class__ = type(type(processor).__name__, (type(processor), renamed), {})
