"""What each model family's prompt updates need to know about an image, besides its size."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from ....core.fast_paths import StepAside
from ....core.requests import Json
from ..followed.known_code import require_known
from .pixelless_image import PixellessImage

FOLLOWS = {
    "images/qwen": [
        "vllm.model_executor.models.qwen2_vl:Qwen2VLProcessingInfo._get_vision_info",
        "vllm.model_executor.models.qwen3_vl:Qwen3VLProcessingInfo._get_vision_info",
        "transformers.models.qwen2_vl.image_processing_qwen2_vl",
    ],
    "images/idefics": [
        "vllm.model_executor.models.idefics3:Idefics3MultiModalProcessor",
        "transformers.models.idefics3.image_processing_idefics3",
        "transformers.models.smolvlm.image_processing_smolvlm",
    ],
    "images/llava": [
        "vllm.model_executor.models.llava:BaseLlavaMultiModalProcessor",
    ],
    "images/gemma3": [
        "vllm.model_executor.models.gemma3_mm:Gemma3MultiModalProcessor",
        "transformers.models.gemma3.image_processing_gemma3",
    ],
    "images/gemma4": [
        "vllm.model_executor.models.gemma4_mm:Gemma4MultiModalProcessor",
    ],
    "images/llama4": [
        "vllm.model_executor.models.mllama4:Mllama4MultiModalProcessor",
    ],
    "images/mistral3": [
        "vllm.model_executor.models.mistral3:Mistral3MultiModalProcessor",
    ],
    "images/internvl": [
        "vllm.model_executor.models.internvl:BaseInternVLMultiModalProcessor",
        "vllm.model_executor.models.interns1:InternS1MultiModalProcessor",
        "transformers.models.got_ocr2.image_processing_got_ocr2",
    ],
    "images/glm": [
        "vllm.model_executor.models.glm4_1v:Glm4vMultiModalProcessor",
        "transformers.models.glm4v.image_processing_glm4v",
        "transformers.models.glm46v.image_processing_glm46v",
    ],
}

Processor = Any  # The family's own subclass of vLLM's `BaseMultiModalProcessor`.
Size = tuple[int, int]


def _nothing(processor: Processor, size: Size, options: Json) -> Json:
    return {}


@cache
def _usual_image_processor(info: Any) -> Any:
    return info.get_image_processor()


def _qwen_grid(processor: Processor, size: Size, options: Json) -> Json:
    info = processor.info
    if "size" in options:  # In transformers the server's pixel counts still come before it.
        options = info.ctx.get_merged_mm_kwargs(options)
    images = info.get_image_processor(**options) if options else _usual_image_processor(info)
    resized, _ = info._get_vision_info(**_sides(size), image_processor=images, mm_kwargs=options)
    patch = info.get_hf_config().vision_config.patch_size
    return {"image_grid_thw": [1, resized.height // patch, resized.width // patch]}


def _glm_grid(processor: Processor, size: Size, options: Json) -> Json:
    """vLLM's own estimate leaves out the least size, so this asks transformers."""
    images, (width, height) = processor.info.get_image_processor(**options), size
    area = processor.info.ctx.get_merged_mm_kwargs(options).get("size") or dict(images.size)
    sides = sys.modules[type(images).__module__].smart_resize(
        num_frames=images.temporal_patch_size,
        height=height,
        width=width,
        temporal_factor=images.temporal_patch_size,
        factor=images.patch_size * images.merge_size,
        min_pixels=area["shortest_edge"],
        max_pixels=area["longest_edge"],
    )
    rows, columns = (side // images.patch_size for side in sides)
    if rows * columns != images.get_number_of_image_patches(height, width, {"size": area}):
        raise StepAside("options")  # One of the family's other processors.
    return {"image_grid_thw": [1, rows, columns]}


def _idefics_tiles(processor: Processor, size: Size, options: Json) -> Json:
    return {"num_patches": processor.info.get_num_patches(**_asked(processor, size, options))}


def _gemma_crops(processor: Processor, size: Size, options: Json) -> Json:
    return {"num_patches": 1 + processor.info.get_num_crops(**_asked(processor, size, options))}


def _llama_tiles(processor: Processor, size: Size, options: Json) -> Json:
    images = {"images": [PixellessImage(size, None)]}
    outputs = processor._postprocess_hf_mm_data(images, options, {"pixel_values": ()})
    return {key: outputs[key][0].tolist() for key in ("patches_per_image", "aspect_ratios")}


def _internvl_tiles(processor: Processor, size: Size, options: Json) -> Json:
    own = processor.info.get_hf_processor(**options)
    tokens = processor.info.get_num_image_tokens(**_sides(size), processor=own)
    return {"image_num_patches": tokens // own.image_seq_length}


def _internvl_hf_tiles(processor: Processor, size: Size, options: Json) -> Json:
    """The processor makes tiles unless told not to, whatever its image processor's setting."""
    info, (width, height) = processor.info, size
    settings = {"crop_to_patches": True} | info.ctx.get_merged_mm_kwargs(options)
    images = info.get_hf_processor(**options).image_processor
    return {"image_num_patches": images.get_number_of_image_patches(height, width, settings)}


def _sides(size: Size) -> Json:
    return {"image_width": size[0], "image_height": size[1]}


def _asked(processor: Processor, size: Size, options: Json) -> Json:
    own = processor.info.get_hf_processor(**options)
    return _sides(size) | {"processor": own, "mm_kwargs": options}


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _is_flag(value: object) -> bool:
    return type(value) is bool


def _is_size(*edges: str) -> Callable[[Any], bool]:
    return lambda value: (
        type(value) is dict and value.keys() == set(edges) and all(map(_is_count, value.values()))
    )


@dataclass(frozen=True, slots=True)
class Family:
    name: str
    """As in `FOLLOWS`. Empty for a model with no tested relative."""
    metadata: Callable[[Processor, Size, Json], Json] = _nothing
    """The processor's outputs other than pixels, for one image."""
    options: Mapping[str, Callable[[Any], bool]] = field(default_factory=dict)
    """The request's `mm_processor_kwargs` that tests show exact. Others go the stock way."""
    has_all_metadata: bool = True
    """Whether `metadata` gives all that a caller gets with the payload of that name."""
    tested: bool = True
    """In a tested family, an image's layout is known not to depend on other images."""

    def takes(self, options: Json, servers: Json) -> bool:
        """How a request's options combine with others of the server's is not known."""
        known = self.options
        if options and not servers.keys() <= known.keys():
            return False
        return all(key in known and known[key](value) for key, value in options.items())


_AREA, _LONGEST_EDGE = _is_size("shortest_edge", "longest_edge"), _is_size("longest_edge")
_QWEN = Family(
    "qwen", _qwen_grid, {"min_pixels": _is_count, "max_pixels": _is_count, "size": _AREA}
)
_IDEFICS = Family(
    "idefics", _idefics_tiles, {"do_image_splitting": _is_flag, "size": _LONGEST_EDGE}
)
_FAMILIES = {
    "Qwen2VLProcessingInfo": _QWEN,
    "Qwen2_5_VLProcessingInfo": _QWEN,
    "Qwen3VLProcessingInfo": _QWEN,
    "Qwen3VLMoeProcessingInfo": _QWEN,
    "Qwen3_5ProcessingInfo": _QWEN,
    "Qwen3_5MoeProcessingInfo": _QWEN,
    "Idefics3ProcessingInfo": _IDEFICS,
    "SmolVLMProcessingInfo": _IDEFICS,
    "LlavaProcessingInfo": Family("llava"),
    "Gemma3ProcessingInfo": Family("gemma3", _gemma_crops, {"do_pan_and_scan": _is_flag}),
    "Gemma4ProcessingInfo": Family(
        "gemma4",
        options={"max_soft_tokens": lambda n: _is_count(n) and n in (70, 140, 280, 560, 1120)},
    ),
    "Mllama4ProcessingInfo": Family("llama4", _llama_tiles, {"max_patches": _is_count}),
    "Mistral3ProcessingInfo": Family("mistral3", options={"size": _LONGEST_EDGE}),
    "InternVLProcessingInfo": Family(
        "internvl", _internvl_tiles, {"max_dynamic_patch": _is_count}, has_all_metadata=False
    ),
    "InternS1ProcessingInfo": Family("internvl", _internvl_hf_tiles, has_all_metadata=False),
    "Glm4vProcessingInfo": Family("glm", _glm_grid, {"size": _AREA}),
}


def family_of(processor: Processor) -> Family:
    """An untested family borrows from its nearest relative, and the start-up check decides."""
    own, *parents = (_FAMILIES.get(cls.__name__) for cls in type(processor.info).__mro__)
    relative = own or next((family for family in parents if family), Family(""))
    if relative.name:
        require_known(f"images/{relative.name}")
    return own or Family(relative.name, relative.metadata, has_all_metadata=False, tested=False)
