"""Decodes a file that cannot be judged by its header, once, and remembers what that showed."""

import hashlib
from collections.abc import Hashable
from math import prod

from cachetools import LRUCache
from vllm.multimodal.media import MediaWithBytes

from ....upstream.media.image_loader import hashed_settings
from ....upstream.media.pixelless_image import decoded
from ....upstream.stock.refusals import blaming_the_request
from ...run import Run

_ENTRY_BYTES = 400


class DecodedSizes:
    def __init__(self, cache_bytes: int) -> None:
        self._by_digest = LRUCache[Hashable, tuple[tuple[int, int], bool]](
            cache_bytes // _ENTRY_BYTES + 1
        )

    def fill_in(self, image: MediaWithBytes, run: Run) -> None:
        """Gives an image that has a `decode_reason` its true size and hash settings, or refuses."""
        key = run.media.cache_salt, hashlib.sha256(image.original_bytes).digest()
        picture = image.media
        known = self._by_digest.get(key)
        run.report.caches.append(("verdicts", 1, 0) if known else ("verdicts", 0, 1))
        if known is None:
            run.media.before_decoding(prod(picture.size))
            run.stepped_aside("image_layout", picture.decode_reason)
            with blaming_the_request():
                whole = decoded(image)
            known = self._by_digest[key] = whole.media.size, whole.io_config is not None
        size, is_converted = known
        picture.set_decoded_size(size)
        image.io_config = hashed_settings(picture.loader, is_converted)
