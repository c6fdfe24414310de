"""Finds the conversation that a request continues, and the messages that it has had before."""

from collections.abc import Hashable, Mapping
from operator import attrgetter

import msgspec

from ....upstream.conversations.messages import Message
from ...memory.compare import equal_items
from ...memory.conversation_cache import CachedConversation, ConversationCache
from .inline_files import InlineFile
from .split import Split

_STABLE_ITEM_FROM_END = 5
"""Clients move `cache_control` among their last messages, which changes their bytes."""
_MOST_CANDIDATES = 3
_NOT_WORTH_KEEPING_BYTES = 1024
_size_of = attrgetter("size")


class Item(msgspec.Struct, eq=False):
    """An entry of a body's `messages` or `input`."""

    text: bytes
    raw: msgspec.Raw
    """A view of `text`, which compares with those of a `Split`."""
    message: Message
    parts: int
    """How many content parts and tool calls it has, for `--max-parts`."""
    may_wait: bool
    attachments: Mapping[str, bytes]
    inline_files: list[InlineFile]
    """Holding these makes the same files get the same URLs in later requests."""
    size: int
    """The length of its text and of its files."""
    weight: int
    """The memory that it holds."""


class Match(msgspec.Struct):
    split: Split
    scope: Hashable
    """The API and the cache salt. A request matches only those with the same scope."""
    found: list[Item | None]
    """For each of the request's messages, the known item, or None if it is new."""
    cached: CachedConversation | None = None
    """The conversation that has most in common with the request."""


class KnownItems:
    def __init__(self, cache: ConversationCache) -> None:
        self._cache = cache

    def match(self, api: str, split: Split) -> Match:
        """Looks up the request's messages from its end, since its beginning may have changed."""
        scope, messages = (api, split.salt), split.messages
        keys = ((scope, bytes(message)) for message in reversed(messages))
        found_in: dict[CachedConversation, list[Item | None]] = {}
        while len(found_in) < _MOST_CANDIDATES and (cached := self._cache.find(keys)):
            if cached not in found_in:
                found_in[cached] = _found_among(last := cached.recall(self), messages)
                if found_in[cached][: len(last)] == last:  # As is usual, it has only grown.
                    return Match(split, scope, found_in[cached], cached)
        # A conversation with the same tools shares at least the prompt's opening.
        if not found_in and (cached := self._cache.find([_settings_key(scope, split)])):
            found_in[cached] = _found_among(cached.recall(self), messages)
        if not found_in:
            return Match(split, scope, [None] * len(messages))
        best = max(found_in, key=lambda one: sum(map(_size_of, filter(None, found_in[one]))))
        return Match(split, scope, found_in[best], best)

    def remember(self, match: Match, items: list[Item]) -> CachedConversation:
        """Caches the request, whose `items` these are, by its first, last and fifth-last item."""
        replaces = bool(match.cached and _supersedes(items, match.cached.recall(self)))
        cached = self._cache.begin(match.cached, replaces, is_first_request=len(items) <= 2)
        places = {"first": 0, "stable": max(len(items) - _STABLE_ITEM_FROM_END, 0), "last": -1}
        keys = {slot: (match.scope, items[place].text) for slot, place in places.items()}
        cached.keep(self, items, sum(map(attrgetter("weight"), items)))
        self._cache.index(cached, keys | {"settings": _settings_key(match.scope, match.split)})
        return cached


def _settings_key(scope: Hashable, split: Split) -> Hashable:
    return scope, hash(split.tools or split.settings)


def _found_among(last: list[Item], messages: list[msgspec.Raw]) -> list[Item | None]:
    count = equal_items(messages, list(map(attrgetter("raw"), last)))
    later = {item.text: item for item in last[count:]}
    return [*last[:count], *[later.get(bytes(message)) for message in messages[count:]]]


def _supersedes(items: list[Item], earlier: list[Item]) -> bool:
    """Whether `earlier` is this conversation, and not another one with the same beginning."""
    count = equal_items(items, earlier)
    dropped = set(earlier[count:]).difference(items[count:])
    dropped_bytes = sum(map(_size_of, dropped))
    if dropped_bytes < _NOT_WORTH_KEEPING_BYTES:
        return True
    return 2 * len(dropped) < len(earlier) and 2 * dropped_bytes < sum(map(_size_of, earlier))
