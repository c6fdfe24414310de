"""Finds, by their bytes, the messages of a request that an earlier one had too."""

from bisect import bisect_left
from collections.abc import Hashable, Mapping
from operator import attrgetter

import msgspec

from ....upstream.conversations.messages import Message
from ...memory.conversation_cache import (
    CachedConversation,
    ConversationCache,
    likely_keys,
    prefix_keys,
)
from .inline_images import InlineFile
from .split import JsonSplitter, Split, likely_salt

_SAMPLE_BYTES = 64
_STABLE_ITEM_FROM_END = 5
"""A client may still change the later ones, to move its cache marks."""
_MOST_CANDIDATES = 3
_NOT_WORTH_KEEPING_BYTES = 1024
_SMALLEST_TO_SKIP_BYTES = 4096
_weight_of, _size_of = attrgetter("weight"), attrgetter("size")
ItemKey = tuple[int, bytes, bytes]
"""An item's length, and its first and last bytes."""


class Item(msgspec.Struct, eq=False):
    """An entry of a body's `messages` or `input`."""

    key: ItemKey
    message: Message
    weight: int
    """The memory that it holds."""
    parts: int
    """How many content parts and tool calls it has, for `--max-parts`."""
    may_wait: bool
    attachments: Mapping[str, bytes]
    inline_files: list[InlineFile]
    """Holding these makes the same images get the same URLs in later requests."""
    size: int
    """The length of its JSON and of those files."""


class _LastRequest(msgspec.Struct):
    text: bytes
    start: int
    items: list[Item]
    ends: list[int]
    """Where each item ends, counted from `start`."""

    def leading_items_in(self, text: bytes, start: int) -> int:
        """How many of the first items `text` repeats from `start` on."""
        own = memoryview(self.text)[self.start :]
        if text.startswith(own[: self.ends[-1]], start):
            return len(self.ends)
        return bisect_left(self.ends, True, key=lambda end: not text.startswith(own[:end], start))


class Match(msgspec.Struct):
    split: Split
    scope: Hashable
    """The API and the cache salt. A request matches only those with the same scope."""
    skipped: list[Item]
    """The first items, which are the last request's and were not scanned."""
    skipped_ends: list[int]
    keys: list[ItemKey]
    found: list[Item | None]
    """For each of the split's spans, the known item, or None if it is new."""
    cached: CachedConversation | None
    """The conversation that has most in common with the request."""


class KnownItems:
    def __init__(self, cache: ConversationCache) -> None:
        self._cache = cache

    def match_json(self, api: str, text: bytes, splitter: JsonSplitter) -> Match:
        """Does not even scan the first messages, if a recent request began with the same bytes."""
        if len(text) >= _SMALLEST_TO_SKIP_BYTES and (start := splitter.likely_start(text)):
            salt = likely_salt(text)
            cached = self._cache.find(likely_keys((api, salt), text, start))
            last: _LastRequest | None = cached.recall(self) if cached else None
            if last and (count := last.leading_items_in(text, start)):
                split = splitter.split_skipping(text, start, start + last.ends[count - 1])
                if split and split.salt == salt:
                    return self._match(api, split, cached, last.items[:count], last.ends[:count])
        return self.match(api, splitter.split(text))

    def match(self, api: str, split: Split) -> Match:
        return self._match(api, split, None, [], [])

    def remember(self, match: Match, items: list[Item]) -> CachedConversation:
        """Caches the request, whose `items` these are.

        It is indexed by samples of its bytes, and by its first item and two late ones, so that the
        next request finds it even after an edit.
        """
        split, scope = match.split, match.scope
        ends = match.skipped_ends + [end - split.start for _, end in split.spans]
        last: _LastRequest | None = match.cached.recall(self) if match.cached else None
        count = len(match.skipped)
        if not (last and last.items[:count] == match.skipped):
            count = 0
        replaces = bool(last and _supersedes(items, last, count))
        is_first_turn = len(items) <= 2
        cached = self._cache.begin(match.cached, replaces, is_first_turn)
        indexed_bytes = ends[count - 1] if replaces and count > 2 else 0
        # If a first turn gets a second, its items' keys will do.
        size = 0 if is_first_turn or not split.start else ends[-1]
        keys = prefix_keys(scope, split.text, split.start, indexed_bytes, size)
        keys["last"] = scope, items[-1].key
        keys["stable"] = scope, items[max(len(items) - _STABLE_ITEM_FROM_END, 0)].key
        if not indexed_bytes:
            keys["first"], keys["tools"] = (scope, items[0].key), _settings_key(match)
        self._cache.index(cached, keys)
        weight = len(split.text) + sum(map(_weight_of, items))
        cached.keep(self, _LastRequest(split.text, split.start, items, ends), weight)
        return cached

    def _match(
        self,
        api: str,
        split: Split,
        cached: CachedConversation | None,
        skipped: list[Item],
        ends: list[int],
    ) -> Match:
        text, scope = split.text, (api, split.salt)
        keys = [
            (
                end - begin,
                text[begin : min(begin + _SAMPLE_BYTES, end)],
                text[max(end - _SAMPLE_BYTES, begin) : end],
            )
            for begin, end in split.spans
        ]
        best = Match(split, scope, skipped, ends, keys, [None] * len(keys), None)
        most_bytes, candidates = -1, self._candidates(best, cached)
        if candidates == [cached] and len(candidates[0].recall(self).items) == len(skipped):
            best.cached = cached  # The usual case: its last request is this one's beginning.
            return best
        for candidate in candidates:
            last: _LastRequest = candidate.recall(self)
            found = _found_in(last, len(skipped) if candidate is cached else 0, split, keys)
            shared = sum(map(_size_of, filter(None, found)))
            if candidate is cached:
                shared += sum(map(_size_of, skipped))
            elif skipped:
                shared += sum(map(_size_of, set(skipped).intersection(last.items)))
            if shared > most_bytes:
                most_bytes, best.found, best.cached = shared, found, candidate
        return best

    def _candidates(
        self, match: Match, by_prefix: CachedConversation | None
    ) -> list[CachedConversation]:
        """A request whose beginning has changed still has the last one's last messages."""
        found = [by_prefix] if by_prefix else []
        keys = ((match.scope, key) for key in reversed(match.keys))
        while len(found) < _MOST_CANDIDATES and (cached := self._cache.find(keys)):
            if cached not in found:
                found.append(cached)
        # Any request with the same tools has at least their part of the prompt.
        if not found and (cached := self._cache.find([_settings_key(match)])):
            found.append(cached)
        return found


def _settings_key(match: Match) -> Hashable:
    return match.scope, hash(match.split.tools or match.split.settings)


def _found_in(
    last: _LastRequest, first: int, split: Split, keys: list[ItemKey]
) -> list[Item | None]:
    """Looks among `last`'s items from `first` on."""
    places = {last.items[index].key: index for index in range(first, len(last.items))}
    text = memoryview(split.text)
    return [
        last.items[index]
        if (index := places.get(key)) is not None
        and last.text.startswith(text[begin:end], last.start + last.ends[index] - key[0])
        else None
        for key, (begin, end) in zip(keys, split.spans, strict=True)
    ]


def _supersedes(items: list[Item], earlier: _LastRequest, leading: int) -> bool:
    """Whether `earlier` is this conversation, and not another one with the same beginning.

    The two are known to share their `leading` items.
    """
    dropped = set(earlier.items[leading:]).difference(items[leading:])
    dropped_bytes = sum(map(_size_of, dropped))
    if dropped_bytes < _NOT_WORTH_KEEPING_BYTES:
        return True
    if 2 * len(dropped) >= len(earlier.items):
        return False
    return 2 * dropped_bytes < sum(map(_size_of, earlier.items))
