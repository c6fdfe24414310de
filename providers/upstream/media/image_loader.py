"""What `ImageMediaIO.load_bytes` would make of an undamaged file, found without its pixels."""

from PIL import Image
from vllm.multimodal.image import normalize_image
from vllm.multimodal.media import ImageMediaIO, MediaConnector, MediaDecodedBudget, MediaWithBytes

from ....core.fast_paths import StepAside
from ....core.requests import Json
from ..version import at_least
from .pixelless_image import PixellessImage

FOLLOWS = {
    "image_layout": [
        "vllm.multimodal.media.image:ImageMediaIO.load_bytes",
        "vllm.multimodal.media.image:ImageMediaIO._convert_image_mode",
        "vllm.multimodal.image:open_image",
        "vllm.multimodal.image:normalize_image",
        "vllm.multimodal.hasher:MultiModalHasher.serialize_item",
    ],
}

_HAS_BACKENDS = at_least(0, 35)


def image_loader(media_options: Json | None) -> ImageMediaIO:
    """It counts the pixels that it decodes, and so serves one request."""
    return MediaConnector(media_options, decoded_budget=MediaDecodedBudget())._image_io()


def loads_plainly(media_options: Json | None) -> bool:
    """Whether images become RGB, and by Pillow. All else here holds only then."""
    options = (media_options or {}).get("image") or {}
    return (
        options.get("image_mode", "RGB") == "RGB" and options.get("image_backend", "pil") == "pil"
    )


def load_without_pixels(opened: Image.Image, data: bytes, loader: ImageMediaIO) -> MediaWithBytes:
    convert = loader._convert_image_mode
    # Two pixels with the file's metadata go through vLLM's own steps. Whether they come out
    # turned, converted or as an error is what would happen to the picture.
    try:
        probe = Image.new(opened.mode, (2, 1))
        probe.info, probe._exif = opened.info, opened._exif
        upright = normalize_image(probe)
        converted = convert(upright)
    except Exception:  # Pillow has no one kind of error for odd metadata.
        raise StepAside("odd_file") from None
    width, height = opened.size
    size = (width, height) if upright.size == probe.size else (height, width)
    return MediaWithBytes(
        PixellessImage(size, loader), data, hashed_settings(loader, converted is not upright)
    )


def hashed_settings(loader: ImageMediaIO, converted: bool) -> Json | None:
    """A colour conversion enters the image's hash."""
    if _HAS_BACKENDS:
        return loader._io_config(converted)
    if not converted:
        return None
    return {"image_mode": loader.image_mode, "rgba_background_color": loader.rgba_background_color}
