"""An image that was read only as far as its header."""

from typing import Any

from PIL import Image
from vllm.multimodal.media import ImageMediaIO, MediaWithBytes


class PixellessImage(Image.Image):
    """Has a size and a mode. Reading its pixels raises."""

    def __init__(
        self, size: tuple[int, int], loader: ImageMediaIO | None, decode_reason: str = ""
    ) -> None:
        super().__init__()
        self._size, self._mode = size, "RGB"
        self.loader = loader
        self.decode_reason = decode_reason
        """Why the file must be decoded to be judged. Until then its size is only a guess."""

    def set_decoded_size(self, size: tuple[int, int]) -> None:
        self._size, self.decode_reason = size, ""


def is_pixelless(item: object) -> bool:
    return isinstance(item, MediaWithBytes) and isinstance(item.media, PixellessImage)


def needs_decoding(item: Any) -> bool:
    return is_pixelless(item) and bool(item.media.decode_reason)


def decoded(item: Any) -> MediaWithBytes:
    """What vLLM's own loader would have given."""
    return item.media.loader.load_bytes(item.original_bytes) if is_pixelless(item) else item
