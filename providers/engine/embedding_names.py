"""Keeps the engine from answering about one item with the embeddings of another.

The engine caches embeddings by an item's hash alone, whatever the request's `cache_salt`. A hash
that is made of a client's uuid says nothing of the item, and two tenants may choose the same uuid.
"""

from hashlib import sha256

from cachetools import LRUCache
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.inputs import MultiModalKwargsItem

from ...core.generation import MediaInput

_MOST_UUIDS, _REMEMBERED_SIZES = 1 << 20, 1 << 16


class EmbeddingNames:
    def __init__(self, cache_is_shared: bool, most_uuids: int = _MOST_UUIDS) -> None:
        """With a cache that other engines write to, no uuid's first item can be known here."""
        self._most_uuids = 0 if cache_is_shared else most_uuids
        # None is ever forgotten, since nothing tells when the engine has dropped an item.
        self._content_by_hash: dict[bytes, bytes] = {}
        self._embeddings_by_name = LRUCache[str, int](_REMEMBERED_SIZES)

    def name_for(self, feature: MediaInput, item: MultiModalKwargsItem) -> str:
        """The item's hash, unless the engine may hold another item under that."""
        name = feature.hash
        if feature.uuid is not None or name.startswith("uuid:"):
            tensors = {key: element.data for key, element in item.items()}
            content = MultiModalHasher.hash_kwargs("blake3", **tensors)
            if not self.is_first_under(name, content):
                name = f"tensors:{content}"
        if self._embeddings_by_name.setdefault(name, feature.embeddings) != feature.embeddings:
            raise feature.error("has the hash of an item of another size")
        return name

    def is_first_under(self, item_hash: str, content: str) -> bool:
        key, digest = (sha256(text.encode()).digest()[:16] for text in (item_hash, content))
        if len(self._content_by_hash) < self._most_uuids:
            self._content_by_hash.setdefault(key, digest)
        return self._content_by_hash.get(key) == digest
