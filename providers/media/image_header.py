"""Reads an image's header, and tells whether it says all that vLLM would learn by decoding."""

import struct
from io import BytesIO
from pathlib import Path

import pybase64
from PIL import Image
from vllm.multimodal.image import open_image
from vllm.multimodal.media import ImageMediaIO, MediaIO, MediaWithBytes

from ...core.fast_paths import StepAside
from ..upstream.image_loader import load_without_pixels
from ..upstream.pixelless_image import PixellessImage

_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN_FRAMES = {0xC0, 0xC1, 0xC2}


class HeaderImageIO(MediaIO):
    """Gives a `PixellessImage` for each file that vLLM's loader would begin to decode."""

    def __init__(self, loader: ImageMediaIO, max_pixels: int) -> None:
        self._loader, self._max_pixels = loader, max_pixels

    def load_bytes(self, data: bytes) -> MediaWithBytes:
        loader = self._loader
        try:
            opened = open_image(BytesIO(data))
        except Exception:
            return loader.load_bytes(data)  # Which refuses it in vLLM's words.
        if opened.width * opened.height > self._max_pixels:
            return loader.load_bytes(data)
        try:
            _check_file(opened, data)
            image = load_without_pixels(opened, data, loader)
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


def _check_file(image: Image.Image, data: bytes) -> None:
    """Raises `StepAside` unless the file is whole, and has nothing that only a decode finds."""
    match image.format:
        case "JPEG" | "MPO":
            _check_jpeg(data)
        case "PNG":
            _check_png(data, image)
        case "WEBP":  # libwebp has already checked that the container is whole.
            if vars(image)["is_animated"]:
                raise StepAside("animated")
        case _:
            raise StepAside("format")


def _check_jpeg(data: bytes) -> None:
    if not data[-1024:].rstrip(b"\0").endswith(b"\xff\xd9"):
        raise StepAside("cut_short")
    position, seen = 2, set[int]()
    while 0xDA not in seen:  # Up to the first scan.
        if position + 4 > len(data):
            raise StepAside("odd_file")
        lead, marker, length = struct.unpack_from(">BBH", data, position)
        if lead != 0xFF or (marker in _JPEG_FRAMES and seen & _JPEG_FRAMES):
            raise StepAside("odd_file")
        seen.add(marker)
        position += 2 + length
    if not (seen & _HUFFMAN_FRAMES and {0xC4, 0xDB} <= seen):  # With both kinds of table.
        raise StepAside("odd_file")


def _check_png(data: bytes, image: Image.Image) -> None:
    if image.mode == "P" and image.palette is None:
        raise StepAside("odd_file")
    position, kind, in_pixels, past_pixels = 8, b"", False, False
    while kind != b"IEND":
        if position + 12 > len(data):
            raise StepAside("cut_short")
        length, kind = struct.unpack_from(">I4s", data, position)
        if kind == b"acTL":
            raise StepAside("animated")
        if kind == b"IDAT" and not past_pixels:
            in_pixels = True
        elif in_pixels:
            # Pillow reads these only after the pixels, and they may hold an orientation.
            past_pixels = True
            dated = data.startswith(b"tEXtdate:", position + 4)  # As ImageMagick writes.
            if not (dated or kind in (b"IEND", b"tIME")):
                raise StepAside("late_metadata")
        position += 12 + length
    if not in_pixels:
        raise StepAside("odd_file")
