"""What a full decode of an image file would cost, and whether it would succeed."""

from io import BytesIO

from vllm.multimodal import image


def pixel_count(data: bytes) -> int:
    """Zero for a file that is not an image."""
    try:
        width, height = image.open_image(BytesIO(data)).size
    except Exception:  # Pillow has no one kind of error for a bad file.
        return 0
    return width * height


def is_damaged(data: bytes) -> bool:
    try:
        image.open_image(BytesIO(data)).load()
    except Exception:
        return True
    return False
