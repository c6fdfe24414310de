"""Image files as cameras, phones and editors write them."""

import io
import random
import struct
import zlib

from PIL import Image

from .bodies import picture

CLIP = b"\0\0\0\x18ftypmp42" + random.Random(0).randbytes(300_000)
"""It has JPEG's end marker in it by chance, as a real one does."""
AFTER_THE_END = [CLIP, b"Image_UTC_Data1700000000SEFT", b"\0" * 5000, b"\xff" * 99, b"\n"]


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def before_end(png, chunk):
    return png[:-12] + chunk + png[-12:]


def animation(kind, seed=0):
    second = Image.new("RGB", (64, 48), "red")
    return picture(kind=kind, seed=seed, save_all=True, append_images=[second])


def without_huffman_tables(jpeg):
    """As a webcam's frames are: a decoder then takes the standard ones."""
    while 0 <= (at := jpeg.find(b"\xff\xc4")) < jpeg.find(b"\xff\xda"):
        jpeg = jpeg[:at] + jpeg[at + 2 + int.from_bytes(jpeg[at + 2 : at + 4]) :]
    return jpeg


def photo(size=(300, 200), kind="jpeg", seed=0, **options):
    """Of noise, so that its file is large."""
    file = io.BytesIO()
    noise = random.Random(seed).randbytes(3 * size[0] * size[1])
    Image.frombytes("RGB", size, noise).save(file, kind, **options)
    return file.getvalue()
