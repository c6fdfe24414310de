"""Keeps the engine from answering about one image with the embeddings of another.

The engine caches embeddings by an image's hash alone, whatever the request's `cache_salt`. A hash
that is made of a client's uuid says nothing of the image, and two tenants may choose the same uuid.
"""

from cachetools import LRUCache
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.inputs import MultiModalKwargsItem

from ...core.generation import ImageInput

_REMEMBERED_HASHES = 1 << 16  # Far more images than the engine's cache holds.


class EmbeddingNames:
    def __init__(self) -> None:
        self._content_by_hash = LRUCache[str, str](_REMEMBERED_HASHES)
        self._embeddings_by_name = LRUCache[str, int](_REMEMBERED_HASHES)

    def name_for(self, image: ImageInput, item: MultiModalKwargsItem) -> str:
        """The image's hash, unless the engine may hold another image under that."""
        name = image.hash
        if image.uuid is not None or name.startswith("uuid:"):
            tensors = {key: element.data for key, element in item.items()}
            content = MultiModalHasher.hash_kwargs("blake3", **tensors)
            if self._content_by_hash.setdefault(name, content) != content:
                name = f"tensors:{content}"
        if self._embeddings_by_name.setdefault(name, image.embeddings) != image.embeddings:
            raise image.error("has the hash of an image of another size")
        return name
