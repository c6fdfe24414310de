"""A worker's recent conversations, each with what the stages kept of its last request.

A conversation is looked up by a few of the request's messages, or by slices of its text. The match
is only a guess, so each stage compares its input with the one that it kept before it reuses
anything. A wrong match costs time, and never a token.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

_SAMPLE_EVERY = 2048
_SAMPLE_LENGTH = 48
_SAMPLES_A_DOUBLING = 16
_KEY_BYTES = 400
_CONVERSATION_BYTES = 4000  # The stages' small objects.
_FIRST_REQUESTS_SHARE = 1 / 16


class CachedConversation:
    """Holds one state for each stage. Only that stage reads it, and it is replaced, not changed."""

    __slots__ = ("budget", "index", "keys", "renewed", "size", "states")

    def __init__(self) -> None:
        self.budget: _LruShare | None = None
        """The budget that the conversation counts towards, or None once it has been evicted."""
        self.index: dict[Hashable, CachedConversation] = {}
        """The index that has the conversation's `keys`."""
        self.keys: Mapping[Any, Hashable] = {}
        self.states: dict[object, tuple[Any, int]] = {}
        """Each stage's state, with its size in bytes."""
        self.renewed: set[object] = set()
        """The stages that have kept a state for the latest request."""
        self.size = 0

    def recall(self, stage: object) -> Any:
        """What the stage kept for the conversation's last request, or None."""
        kept = self.states.get(stage)
        return kept and kept[0]

    def keep(self, stage: object, state: object, size: int) -> None:
        if self.budget:
            replaced = self.states.get(stage)
            self.states[stage] = state, size
            self.renewed.add(stage)
            self.budget.charge(self, size - replaced[1] if replaced else size)

    def leave_index(self) -> None:
        for key in self.keys.values():
            if self.index.get(key) is self:
                del self.index[key]

    def __enter__(self) -> None:
        """If the block raises, drops the states of the stages that it did not reach.

        They would still hold the last request's messages, for which the read stage is no longer
        charged.
        """

    def __exit__(self, kind: object, _error: object, _traceback: object) -> None:
        for stage in self.states.keys() - self.renewed if kind else ():
            if self.budget:
                self.budget.charge(self, -self.states.pop(stage)[1])


NOT_CACHED = CachedConversation()
"""Recalls nothing, and keeps nothing."""


class _LruShare:
    """Evicts the least recently used conversations once they take more than their bytes."""

    def __init__(self, most_bytes: float) -> None:
        self._most_bytes, self._size = most_bytes, 0
        self._oldest_first: dict[CachedConversation, None] = {}

    def add(self, cached: CachedConversation) -> None:
        """Evicts nothing: the next charge makes room."""
        cached.budget = self
        self._oldest_first[cached] = None
        self._size += cached.size

    def remove(self, cached: CachedConversation) -> None:
        cached.budget = None
        del self._oldest_first[cached]
        self._size -= cached.size

    def charge(self, cached: CachedConversation, size: int) -> None:
        cached.size += size
        self._size += size
        if cached.size > self._most_bytes:
            self.evict(cached)
        while self._size > self._most_bytes:
            self.evict(next(iter(self._oldest_first)))

    def evict(self, cached: CachedConversation) -> None:
        self.remove(cached)
        cached.leave_index()


class ConversationCache:
    """One model's conversations. Every key must hold its request's cache salt."""

    def __init__(self, most_bytes: int, budgets: tuple[_LruShare, _LruShare] | None = None) -> None:
        self._by_key: dict[Hashable, CachedConversation] = {}
        # Many first requests get no second, and must not push out the conversations that go on.
        self._first_requests, self._later_requests = budgets or (
            _LruShare(most_bytes * _FIRST_REQUESTS_SHARE),
            _LruShare(most_bytes * (1 - _FIRST_REQUESTS_SHARE)),
        )

    def for_another_model(self) -> "ConversationCache":
        """An empty cache that shares this one's bytes."""
        return ConversationCache(0, (self._first_requests, self._later_requests))

    def find(self, keys: Iterable[Hashable]) -> CachedConversation | None:
        """The conversation of the first key that has one."""
        return next(filter(None, map(self._by_key.get, keys)), None)

    def begin(
        self, earlier: CachedConversation | None, replaces: bool, is_first_request: bool
    ) -> CachedConversation:
        """The entry for a request that starts from `earlier`: that one itself, or else a copy."""
        if replaces and earlier and earlier.budget:
            earlier.budget.remove(cached := earlier)
            cached.renewed.clear()
        else:
            cached = CachedConversation()
            cached.index, cached.states = self._by_key, earlier.states.copy() if earlier else {}
            cached.size = _CONVERSATION_BYTES + sum(size for _, size in cached.states.values())
        (self._first_requests if is_first_request else self._later_requests).add(cached)
        return cached

    def index(self, cached: CachedConversation, keys: Mapping[Any, Hashable]) -> None:
        """Makes the values of `keys` find the conversation, in place of its old keys."""
        if cached.budget:
            more_keys = len(keys) - len(cached.keys)
            cached.leave_index()
            cached.keys = keys
            self._by_key.update(dict.fromkeys(keys.values(), cached))
            cached.budget.charge(cached, _KEY_BYTES * more_keys)

    def by_prefix(self, scope: Hashable, text: Sequence[Any], start: int = 0) -> CachedConversation:
        """The entry for a request that is one text, or one list of IDs, from `start` on."""
        if len(text) - start < _SAMPLE_EVERY:
            return NOT_CACHED
        keys = dict(_samples(scope, text, start))
        shared = next((at for at in reversed(keys) if keys[at] in self._by_key), 0)
        found = self._by_key.get(keys.get(shared))
        goes_on = bool(found and 2 * shared > max(found.keys, default=0))
        cached = self.begin(found, replaces=goes_on, is_first_request=not goes_on)
        self.index(cached, keys)
        return cached


def _samples(scope: Hashable, text: Sequence[Any], start: int) -> Iterator[tuple[int, Hashable]]:
    """Keys for slices of the text, by their places. Their spacing grows, so megabytes take few."""
    at = 0
    while start + (at := at + max(_SAMPLE_EVERY, at // _SAMPLES_A_DOUBLING)) <= len(text):
        sample: Any = text[start + at - _SAMPLE_LENGTH : start + at]
        yield at, (scope, at, hash(tuple(sample)) if type(sample) is list else sample)
