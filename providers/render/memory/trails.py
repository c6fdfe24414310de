"""A worker's recent conversations, each with what the stages kept of its last request.

A key only suggests a trail. Each stage compares its new input with the one that it kept, so the
wrong trail costs time and never a token.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

_SHORTEST_PREFIX = 1024
_SAMPLE_LENGTH = 48
_KEY_BYTES = 300
_TRAIL_BYTES = 4000  # The stages' small objects.


class Trail:
    """Holds one state for each stage, which only that stage reads and which is never changed."""

    __slots__ = ("keys", "size", "states", "trails")

    def __init__(self, trails: "Trails | None" = None, keys: Sequence[Hashable] = ()) -> None:
        """With no arguments, one that is not kept."""
        self.trails, self.keys = trails, keys
        self.states: dict[object, tuple[Any, int]] = {}
        self.size = 0

    def recall(self, owner: object) -> Any:
        """What `owner` kept for the request that this one resumes, or None."""
        kept = self.states.get(owner)
        return kept and kept[0]

    def keep(self, owner: object, state: object, size: int) -> None:
        replaced = self.states.get(owner)
        self.states[owner] = state, size
        if self.trails:
            self.trails.charge(self, size - replaced[1] if replaced else size)


class Trails:
    def __init__(self, budget_bytes: int) -> None:
        self._budget, self._size = budget_bytes, 0
        self._oldest_first: dict[Trail, None] = {}
        self._by_key: dict[Hashable, Trail] = {}

    def find(self, keys: Iterable[Hashable]) -> Trail | None:
        """By the first key that has one. A key must hold its request's cache salt."""
        return next(filter(None, map(self._by_key.get, keys)), None)

    def begin(self, keys: Sequence[Hashable], resumes: Trail | None, replaces: bool) -> Trail:
        """A request's trail. Unless it `replaces` the one that it resumes, both are kept."""
        trail, size = Trail(self, keys), _TRAIL_BYTES + _KEY_BYTES * len(keys)
        self._oldest_first[trail] = None
        self._by_key.update(dict.fromkeys(keys, trail))
        if resumes:
            trail.states = resumes.states.copy()
            size += sum([kept[1] for kept in trail.states.values()])
            if replaces and resumes.trails:
                self._forget(resumes)
        self.charge(trail, size)
        return trail

    def by_prefix(self, scope: Hashable, text: Sequence[Any], start: int = 0) -> Trail:
        """For a request that is known only as one text, or one list of IDs, from `start` on."""
        if not (keys := prefix_keys(scope, text, start, len(text))):
            return Trail()
        for key in keys:
            if found := self._by_key.get(key):
                longest: Any = found.keys[0]
                return self.begin(keys, found, replaces=2 * key[1] > longest[1])
        return self.begin(keys, None, replaces=False)

    def charge(self, trail: Trail, size: int) -> None:
        trail.size += size
        self._size += size
        if trail.size > self._budget:
            self._forget(trail)
        while self._size > self._budget:
            self._forget(next(iter(self._oldest_first)))

    def _forget(self, trail: Trail) -> None:
        del self._oldest_first[trail]
        self._size -= trail.size
        trail.trails = None
        for key in trail.keys:
            if self._by_key.get(key) is trail:
                del self._by_key[key]


def prefix_keys(
    scope: Hashable, text: Sequence[Any], start: int, end: int
) -> list[tuple[Hashable, int, Hashable]]:
    """Samples of a text, the latest first, and the denser the nearer they are to its end.

    A text that has grown shares a key with its earlier form, no further back than about twice
    what was added. Texts with one beginning share the key of some power of two.
    """
    size, step, offsets = end - start, _SHORTEST_PREFIX, set[int]()
    while step <= size:
        last = size - size % step
        offsets.update((step, last, last - step))
        step *= 2
    offsets.discard(0)
    frozen: Any = tuple if type(text) is list else type(text)
    return [
        (scope, at, frozen(text[start + at - _SAMPLE_LENGTH : start + at]))
        for at in sorted(offsets, reverse=True)
    ]
