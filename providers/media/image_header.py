"""Reads an image's header, and tells whether it says all that vLLM would learn by decoding."""

from io import BytesIO
from pathlib import Path

import pybase64
from PIL import Image
from vllm.multimodal.image import open_image
from vllm.multimodal.media import ImageMediaIO, MediaIO, MediaWithBytes

from ...core.fast_paths import StepAside
from ..upstream.image_loader import load_without_pixels
from ..upstream.pixelless_image import PixellessImage
from .jpeg import check_jpeg
from .png import with_late_chunks


class HeaderImageIO(MediaIO):
    """Gives a `PixellessImage` for each file that vLLM's loader would begin to decode."""

    def __init__(self, loader: ImageMediaIO, max_pixels: int) -> None:
        self._loader, self._max_pixels = loader, max_pixels

    def load_bytes(self, data: bytes) -> MediaWithBytes:
        loader = self._loader
        try:
            opened = _open(data)
        except Exception:
            return loader.load_bytes(data)  # Which refuses it in vLLM's words.
        if opened.width * opened.height > self._max_pixels:
            return loader.load_bytes(data)
        try:
            image = _judged_by_header(opened, data, loader)
        except StepAside as reason:
            image = MediaWithBytes(PixellessImage(opened.size, loader, str(reason)), data)
        if budget := loader.decoded_budget:
            loader.decoded_budget = None  # So that a later decode is not charged again.
            budget.charge(opened.width * opened.height * 4)
        return image

    def load_base64(self, media_type: str, data: str) -> MediaWithBytes:
        return self.load_bytes(pybase64.b64decode(data, validate=True))

    def load_file(self, filepath: Path) -> MediaWithBytes:
        return self.load_bytes(filepath.read_bytes())


def _open(data: bytes) -> Image.Image:
    """vLLM tries the formats alphabetically, which takes longer than reading the header."""
    for magic, name in ((b"\xff\xd8\xff", "JPEG"), (b"\x89PNG", "PNG")):
        if data.startswith(magic) and not data.startswith(b"PCD_", 2048):  # Photo CD comes first.
            return Image.open(BytesIO(data), formats=[name])
    return open_image(BytesIO(data))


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
