"""What a full decode of an image file would cost, and whether it would succeed."""

from io import BytesIO

from PIL import Image
from vllm.multimodal import image

_open = getattr(image, "open_image", Image.open)  # vLLM's own takes fewer formats.


def pixel_count(data: bytes) -> int:
    """Zero for a file that is not an image."""
    try:
        width, height = _open(BytesIO(data)).size
    except Exception:  # Pillow has no one kind of error for a bad file.
        return 0
    return width * height


def is_damaged(data: bytes) -> bool:
    try:
        _open(BytesIO(data)).load()
    except Exception:
        return True
    return False
