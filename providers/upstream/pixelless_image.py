"""An image that was read only as far as its header."""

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
        self.plain_hash: str | None = None
        """Its hash with no options, once known, for when its message comes back."""
        self.decode_reason = decode_reason
        """Why the file must be decoded after all. Its size is then only good for refusing it."""


def is_pixelless(item: object) -> bool:
    return isinstance(item, MediaWithBytes) and isinstance(item.media, PixellessImage)


def decoded(item: MediaWithBytes) -> MediaWithBytes:
    """What vLLM's own loader would have given."""
    return item.media.loader.load_bytes(item.original_bytes) if is_pixelless(item) else item
