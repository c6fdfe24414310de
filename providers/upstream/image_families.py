"""What each model family's prompt updates need to know about an image, besides its size."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...core.requests import Json

Info = Any  # The family's own subclass of vLLM's `BaseProcessingInfo`.


def _nothing(info: Info, width: int, height: int, options: Json) -> Json:
    return {}


def _qwen_grid(info: Info, width: int, height: int, options: Json) -> Json:
    size, _ = info._get_vision_info(
        image_width=width,
        image_height=height,
        image_processor=info.get_image_processor(**options),
        mm_kwargs=options,
    )
    patch = info.get_hf_config().vision_config.patch_size
    return {"image_grid_thw": [1, size.height // patch, size.width // patch]}


def _idefics_tiles(info: Info, width: int, height: int, options: Json) -> Json:
    return {"num_patches": info.get_num_patches(**_sized(info, width, height, options))}


def _gemma_crops(info: Info, width: int, height: int, options: Json) -> Json:
    return {"num_patches": 1 + info.get_num_crops(**_sized(info, width, height, options))}


def _sized(info: Info, width: int, height: int, options: Json) -> Json:
    processor = info.get_hf_processor(**options)
    return {
        "image_width": width,
        "image_height": height,
        "processor": processor,
        "mm_kwargs": options,
    }


@dataclass(frozen=True, slots=True)
class Family:
    metadata: Callable[[Info, int, int, Json], Json] = _nothing
    """The processor's outputs other than pixels, for one image."""
    options: Mapping[str, type] = field(default_factory=dict)
    """The request's `mm_processor_kwargs` that tests show exact. Others go the stock way."""
    tested: bool = True


_QWEN = Family(_qwen_grid, {"min_pixels": int, "max_pixels": int})
_IDEFICS = Family(_idefics_tiles, {"do_image_splitting": bool})
_FAMILIES = {
    "Qwen2VLProcessingInfo": _QWEN,
    "Qwen2_5_VLProcessingInfo": _QWEN,
    "Qwen3VLProcessingInfo": _QWEN,
    "Idefics3ProcessingInfo": _IDEFICS,
    "SmolVLMProcessingInfo": _IDEFICS,
    "LlavaProcessingInfo": Family(),
    "Gemma3ProcessingInfo": Family(_gemma_crops, {"do_pan_and_scan": bool}),
}


def family_of(info: Info) -> Family:
    """An untested family borrows from its nearest relative, and the start-up check decides."""
    own, *parents = (_FAMILIES.get(cls.__name__) for cls in type(info).__mro__)
    relative = next((family for family in parents if family), Family())
    return own or Family(relative.metadata, tested=False)
