"""Reads an image's header, and tells whether it says all that vLLM would learn by decoding."""

from io import BytesIO
from math import inf, prod

from PIL import Image
from vllm.multimodal.image import open_image
from vllm.multimodal.media import ImageMediaIO, MediaWithBytes

from ...core.fast_paths import StepAside
from ..upstream.media.image_loader import load_without_pixels
from ..upstream.media.pixelless_image import PixellessImage
from .connector import FileIO
from .jpeg import check_jpeg
from .png import with_late_chunks


class HeaderImageIO(FileIO):
    """Gives a `PixellessImage` for each file that vLLM's loader would begin to decode."""

    def __init__(self, loader: ImageMediaIO, max_pixels: int) -> None:
        self._loader, self._max_pixels = loader, max_pixels
        self._max_bytes = loader.get_max_bytes() or inf

    def load_bytes(self, data: bytes) -> MediaWithBytes:
        loader = self._loader
        image = _opened_by_pillow(data, loader) if len(data) <= self._max_bytes else None
        if image is None or (pixels := prod(image.media.size)) > self._max_pixels:
            return loader.load_bytes(data)  # vLLM's loader refuses it, in its own words.
        if budget := loader.decoded_budget:
            loader.decoded_budget = None  # So that a later decode is not charged again.
            budget.charge(pixels * 4)
        return image


def _opened_by_pillow(data: bytes, loader: ImageMediaIO) -> MediaWithBytes | None:
    try:
        name = _format_of(data)
        opened = Image.open(BytesIO(data), formats=[name]) if name else open_image(BytesIO(data))
    except Exception:
        return None
    try:
        return _judged_by_header(opened, data, loader)
    except StepAside as reason:
        return MediaWithBytes(PixellessImage(opened.size, loader, str(reason)), data)


def _format_of(data: bytes) -> str | None:
    """vLLM tries the formats alphabetically, which takes longer than reading the header."""
    if data.startswith(b"\xff\xd8\xff"):
        return "JPEG"
    is_photo_cd = data.startswith(b"PCD_", 2048)
    return "PNG" if data.startswith(b"\x89PNG") and not is_photo_cd else None


def _judged_by_header(opened: Image.Image, data: bytes, loader: ImageMediaIO) -> MediaWithBytes:
    """Raises `StepAside` unless the file is whole, and has nothing that only a decode finds."""
    match opened.format:
        case "JPEG" | "MPO":
            image = load_without_pixels(opened, data, loader)
            # vLLM takes some damaged files, and then does not turn them.
            is_plain = image.media.size == opened.size and "progressive" not in opened.info
            check_jpeg(data, trusts_last_bytes=is_plain)
            return image
        case "PNG":
            return load_without_pixels(with_late_chunks(opened, data), data, loader)
        case "WEBP":  # libwebp has already checked that the container is whole.
            if vars(opened)["is_animated"]:
                raise StepAside("animated")
            return load_without_pixels(opened, data, loader)
    raise StepAside("format")
