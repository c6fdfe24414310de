"""Reads an image's header, and predicts what vLLM's loader would make of the whole file."""

import struct
from io import BytesIO
from pathlib import Path

import pybase64
from PIL import Image
from vllm.multimodal.image import normalize_image, open_image
from vllm.multimodal.media import ImageMediaIO, MediaIO, MediaWithBytes

from ..run import Run, StepAside

_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN_FRAMES = {0xC0, 0xC1, 0xC2}


class PixellessImage(Image.Image):
    """Has a size and a mode. Reading its pixels raises."""

    def __init__(self, size: tuple[int, int], loader: ImageMediaIO | None, doubt: str = "") -> None:
        super().__init__()
        self._size, self._mode, self.loader = size, "RGB", loader
        self.plain_hash: str | None = None
        """Its hash with no options, once known, for when it comes back from the history."""
        self.doubt = doubt
        """Why the file must be decoded after all. Its size is then only good for refusing it."""


class HeaderImageIO(MediaIO):
    """Gives a `PixellessImage` for each file that vLLM's loader would begin to decode."""

    def __init__(self, loader: ImageMediaIO, run: Run) -> None:
        self._loader, self._run = loader, run

    def load_bytes(self, data: bytes) -> MediaWithBytes:
        loader = self._loader
        try:
            opened = open_image(BytesIO(data))
        except Exception:
            return loader.load_bytes(data)  # Which refuses it in vLLM's words.
        if opened.width * opened.height > self._run.limits.max_image_pixels:
            return loader.load_bytes(data)
        try:
            image = _from_header(opened, data, loader)
        except Exception as error:
            doubt = str(error) if isinstance(error, StepAside) else "odd_file"
            image = MediaWithBytes(PixellessImage(opened.size, loader, doubt), data)
        if budget := self._loader.decoded_budget:
            self._loader.decoded_budget = None  # So that a later decode is not charged again.
            budget.charge(image.media.width * image.media.height * 4)
        return image

    def load_base64(self, media_type: str, data: str) -> MediaWithBytes:
        return self.load_bytes(pybase64.b64decode(data, validate=True))

    def load_file(self, filepath: Path) -> MediaWithBytes:
        return self.load_bytes(filepath.read_bytes())


def is_pixelless(item: object) -> bool:
    return isinstance(item, MediaWithBytes) and isinstance(item.media, PixellessImage)


def decoded(item: MediaWithBytes) -> MediaWithBytes:
    return item.media.loader.load_bytes(item.original_bytes) if is_pixelless(item) else item


def is_damaged(data: bytes) -> bool:
    try:
        open_image(BytesIO(data)).load()
    except Exception:
        return True
    return False


def _from_header(image: Image.Image, data: bytes, loader: ImageMediaIO) -> MediaWithBytes:
    if loader.image_backend != "pil" or loader.image_mode != "RGB":
        raise StepAside("options")
    width, height = image.size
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

    # Two pixels with the file's metadata go through vLLM's own steps. Whether they come out
    # turned, converted or as an error is what would happen to the picture.
    probe = Image.new(image.mode, (2, 1))
    probe.info, probe._exif = image.info, image._exif
    upright = normalize_image(probe)
    converted = loader._convert_image_mode(upright)
    size = (width, height) if upright.size == probe.size else (height, width)
    io_config = loader._io_config(converted is not upright)
    return MediaWithBytes(PixellessImage(size, loader), data, io_config)


def _check_jpeg(data: bytes) -> None:
    if not data[-1024:].rstrip(b"\0").endswith(b"\xff\xd9"):
        raise StepAside("cut_short")
    position, seen = 2, set[int]()
    while 0xDA not in seen:  # Up to the first scan.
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
