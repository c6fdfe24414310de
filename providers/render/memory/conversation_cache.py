"""A worker's recent conversations, each with what the stages kept of its last request.

A key only suggests a trail. Each stage compares its new input with the one that it kept, so the
wrong trail costs time and never a token.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, cast

_SAMPLE_EVERY = 2048
_SAMPLE_LENGTH = 48
_SAMPLES_A_DOUBLING = 16
_KEY_BYTES = 400
_TRAIL_BYTES = 4000  # The stages' small objects.
_FIRST_TURNS_SHARE = 1 / 16


class Trail:
    """Holds one state for each stage, which only that stage reads and which is never changed."""

    __slots__ = ("index", "keys", "shelf", "size", "states")

    def __init__(self) -> None:
        self.shelf: _Shelf | None = None
        """None if the trail is not kept."""
        self.index: dict[Hashable, Trail] = {}
        """Its model's trails, by their keys."""
        self.keys: dict[Hashable, Hashable] = {}
        self.states: dict[object, tuple[Any, int]] = {}
        self.size = 0

    def recall(self, owner: object) -> Any:
        """What `owner` kept for the request that this one resumes, or None."""
        kept = self.states.get(owner)
        return kept and kept[0]

    def keep(self, owner: object, state: object, size: int) -> None:
        if self.shelf:
            replaced = self.states.get(owner)
            self.states[owner] = state, size
            self.shelf.charge(self, size - replaced[1] if replaced else size)

    def __enter__(self) -> None:
        """Forgets the trail if the block raises.

        The stages that were not reached would still hold the last request's messages, which only
        the read stage is charged for.
        """

    def __exit__(self, kind: object, _error: object, _traceback: object) -> None:
        if kind and self.shelf:
            self.shelf.forget(self)


NO_TRAIL = Trail()
"""For a request of which nothing is to be kept."""


class _Shelf:
    def __init__(self, budget_bytes: float) -> None:
        self._budget, self._size = budget_bytes, 0
        self._oldest_first: dict[Trail, None] = {}

    def add(self, trail: Trail) -> None:
        """Does not make room for it: the next charge does."""
        trail.shelf = self
        self._oldest_first[trail] = None
        self._size += trail.size

    def remove(self, trail: Trail) -> None:
        trail.shelf = None
        del self._oldest_first[trail]
        self._size -= trail.size

    def charge(self, trail: Trail, size: int) -> None:
        trail.size += size
        self._size += size
        if trail.size > self._budget:
            self.forget(trail)
        while self._size > self._budget:
            self.forget(next(iter(self._oldest_first)))

    def forget(self, trail: Trail) -> None:
        self.remove(trail)
        for key in trail.keys.values():
            if trail.index.get(key) is trail:
                del trail.index[key]


class Trails:
    """A key must hold its request's cache salt."""

    def __init__(self, budget_bytes: int, shelves: tuple[_Shelf, _Shelf] | None = None) -> None:
        self._by_key: dict[Hashable, Trail] = {}
        # Many first turns get no second, and must not push out the conversations that go on.
        self._first_turns, self._conversations = shelves or (
            _Shelf(budget_bytes * _FIRST_TURNS_SHARE),
            _Shelf(budget_bytes * (1 - _FIRST_TURNS_SHARE)),
        )

    def for_another_model(self) -> "Trails":
        """With the same budget, and none of the same trails."""
        return Trails(0, (self._first_turns, self._conversations))

    def find(self, keys: Iterable[Hashable]) -> Trail | None:
        """By the first key that has one."""
        return next(filter(None, map(self._by_key.get, keys)), None)

    def begin(self, resumes: Trail | None, replaces: bool, is_first_turn: bool) -> Trail:
        """A request's trail: the one that it `replaces`, or else a new one beside that."""
        if replaces and resumes and resumes.shelf:
            trail = resumes
            resumes.shelf.remove(trail)
        else:
            trail = Trail()
            trail.index = self._by_key
            trail.states = resumes.states.copy() if resumes else {}
            trail.size = _TRAIL_BYTES + sum(size for _, size in trail.states.values())
        (self._first_turns if is_first_turn else self._conversations).add(trail)
        return trail

    def index(self, trail: Trail, keys: dict[Hashable, Hashable]) -> None:
        """Each key replaces the one that the trail had in the same slot."""
        if not trail.shelf:
            return
        by_key, own, count = self._by_key, trail.keys, len(trail.keys)
        for slot, key in keys.items():
            if by_key.get(old := own.get(slot)) is trail:
                del by_key[old]
            by_key[key], own[slot] = trail, key
        trail.shelf.charge(trail, _KEY_BYTES * (len(own) - count))

    def by_prefix(self, scope: Hashable, text: Sequence[Any], start: int = 0) -> Trail:
        """For a request that is known only as one text, or one list of IDs, from `start` on."""
        if len(text) - start < _SAMPLE_EVERY:
            return NO_TRAIL
        found, shared = None, 0
        for key in likely_keys(scope, text, start):
            if found := self._by_key.get(key):
                shared = key[1]
                break
        goes_on = bool(found and 2 * shared > max(cast(list[int], found.keys), default=0))
        trail = self.begin(found, replaces=goes_on, is_first_turn=not goes_on)
        self.index(trail, prefix_keys(scope, text, start, 0, len(text) - start))
        return trail


def prefix_keys(
    scope: Hashable, text: Sequence[Any], start: int, after: int, size: int
) -> dict[Hashable, Hashable]:
    """Samples of the text that begins at `start`, from `after` up to its `size`."""
    keys: dict[Hashable, Hashable] = {}
    at = after - after % _spacing(after)
    while (at := at + _spacing(at)) <= size:
        keys[at] = _sample(scope, text, start, at)
    return keys


def likely_keys(
    scope: Hashable, text: Sequence[Any], start: int
) -> Iterator[tuple[Hashable, int, Hashable]]:
    """Goes back from the text's end in growing steps, to find the longest known prefix soon."""
    at = len(text) - start
    step = _spacing(at)
    while (at := at - at % _spacing(at)) > 0:
        yield _sample(scope, text, start, at)
        at -= min(step, at // 2)
        step *= 2


def _spacing(at: int) -> int:
    """A power of two. It grows with the text, so that megabytes of images take few samples."""
    return max(_SAMPLE_EVERY, (1 << at.bit_length()) // (2 * _SAMPLES_A_DOUBLING))


def _sample(
    scope: Hashable, text: Sequence[Any], start: int, at: int
) -> tuple[Hashable, int, Hashable]:
    sample: Any = text[start + at - _SAMPLE_LENGTH : start + at]
    return scope, at, hash(tuple(sample)) if type(sample) is list else sample
