"""Values that a conversation's last request also needed."""

from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, TypeVar

from .conversation_cache import CachedConversation

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
_ENTRY_BYTES = 200


class Memo:
    """Serves one request, as a context. Only the entries that it asks for are kept for the next.

    They are kept even if it raises: a conversation that is refused for its length comes again.
    """

    def __init__(self, cached: CachedConversation, owner: object) -> None:
        self._cached, self._owner = cached, owner
        self._last: dict[Any, tuple[Any, int]] = cached.recall(owner) or {}
        self._entries: dict[Any, tuple[Any, int]] = {}
        self._misses = 0

    def each(self, keys: Sequence[K], make: Callable[[K], tuple[V, int]]) -> list[V]:
        """`make` gives a key's value, and the bytes that keeping both would hold."""
        entries: list[Any] = list(map(self._last.get, keys))
        self._entries.update(compress(zip(keys, entries, strict=True), entries))
        return [
            entry[0] if entry else self.one(key, make)
            for key, entry in zip(keys, entries, strict=True)
        ]

    def one(self, key: K, make: Callable[[K], tuple[V, int]]) -> V:
        entry = self._entries.get(key) or self._last.get(key) or self._made(key, make)
        self._entries[key] = entry
        return entry[0]

    def hits_and_misses(self) -> tuple[int, int]:
        return max(len(self._entries) - self._misses, 0), self._misses

    def _made(self, key: K, make: Callable[[K], tuple[V, int]]) -> tuple[V, int]:
        self._misses += 1
        return make(key)

    def __enter__(self) -> "Memo":
        return self

    def __exit__(self, *_: object) -> None:
        size = sum([entry[1] + _ENTRY_BYTES for entry in self._entries.values()])
        self._cached.keep(self._owner, self._entries, size)
