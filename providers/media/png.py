"""Reads all of a PNG file's chunks but its pixels."""

import struct
from io import BytesIO

from PIL import Image
from vllm.multimodal.image import open_image

from ...core.fast_paths import StepAside

_CHUNK_HEAD = struct.Struct(">I4s")
_FRAMING_BYTES = 12
_MOST_CHUNKS = 100_000
_METADATA = frozenset({b"tEXt", b"zTXt", b"iTXt", b"eXIf"})
# Pillow would act on these too, although they belong before the pixels.
_MISPLACED = frozenset({b"tRNS", b"iCCP", b"gAMA", b"cHRM", b"sRGB", b"pHYs", b"fcTL", b"fdAT"})


def with_late_chunks(opened: Image.Image, data: bytes) -> Image.Image:
    """The file's header as Pillow has it after a decode: a late chunk may hold an orientation.

    Raises `StepAside` unless the file is whole and plain.
    """
    if opened.mode == "P" and opened.palette is None:
        raise StepAside("odd_file")
    pixels_start, late = _pixels_and_late_chunks(data)
    if not late:
        return opened
    first_pixels = data[pixels_start : pixels_start + _CHUNK_HEAD.size]
    try:
        return open_image(BytesIO(b"".join([data[:pixels_start], *late, first_pixels])))
    except Exception:  # Pillow is stricter with a chunk that comes early.
        raise StepAside("late_metadata") from None


def _pixels_and_late_chunks(data: bytes) -> tuple[int, list[bytes]]:
    position, pixels_start, past_pixels, late = 8, 0, False, list[bytes]()
    for _ in range(_MOST_CHUNKS):
        if position + _FRAMING_BYTES > len(data):
            raise StepAside("cut_short")
        length, kind = _CHUNK_HEAD.unpack_from(data, position)
        end = position + _FRAMING_BYTES + length
        if kind == b"IDAT" and not past_pixels:
            pixels_start = pixels_start or position
        elif kind == b"IEND" and pixels_start:
            return pixels_start, late
        elif kind == b"acTL":
            raise StepAside("animated")
        elif pixels_start:
            past_pixels = True
            if kind in _METADATA:
                late.append(data[position:end])
            elif kind in _MISPLACED or not (kind.isalpha() and kind[:1].islower()):
                raise StepAside("late_metadata")
        position = end
    raise StepAside("odd_file")
