"""Tokenizes a text in segments, and only those that the conversation's last text did not have."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise
from operator import attrgetter

import msgspec

from .....core.results import Report
from ...memory.compare import equal_items
from ...memory.conversation_cache import CachedConversation
from .cuts import Cuts

_SEGMENT_BYTES = 250
_ids_of, _weight_of = attrgetter("ids"), attrgetter("weight")
Place = tuple[int, int]
"""A piece's index, and an offset in it."""


class _Segment(msgspec.Struct, gc=False):
    ids: bytes
    weight: int


class _Text(msgspec.Struct, frozen=True, gc=False):
    """The text of one segment."""

    pieces: tuple[str, ...]
    first_offset: int
    last_offset: int
    """Where it ends in its last piece, or 0 if it takes all of that."""


class _Tokenized(msgspec.Struct):
    pieces: list[str]
    starts: list[Place]
    segments: list[_Segment]
    """One for each start, or one fewer if the text was not tokenized to its end."""


class Segments:
    def __init__(self, cuts: Cuts) -> None:
        self._cuts = cuts

    def encode(
        self,
        pieces: list[str],
        encode: Callable[[str], bytes],
        most_bytes: float,
        extra_weight: int,
        cached: CachedConversation,
        report: Report,
    ) -> list[bytes]:
        """Gives each segment's IDs, or stops once the new ones are over `most_bytes`.

        `pieces` join into the text. `extra_weight` is any memory of theirs that is not yet charged.
        """
        last: _Tokenized = cached.recall(Segments) or _Tokenized([], [(0, 0)], [])
        shared = equal_items(pieces, last.pieces)
        kept = max(bisect_left(last.starts, (shared, 0)) - 1, 0)
        starts, segments = last.starts[: kept + 1], last.segments[:kept]
        for index in range(starts[-1][0] + 1 if kept else 0, len(pieces)):
            if (offset := self._cuts.early_in(pieces[index])) >= 0 and (index or offset):
                starts.append((index, offset))
        earlier = zip(_texts(last.pieces, last.starts[kept:]), last.segments[kept:], strict=False)
        moved = dict(earlier)
        misses = 0
        try:
            for text in _texts(pieces, starts[kept:]):
                if (segment := moved.get(text) if moved else None) is None:
                    segment = _tokenized(text, encode)
                    misses += 1
                    most_bytes -= len(segment.ids)
                segments.append(segment)
                if most_bytes < 0:
                    break
        finally:  # A conversation that is refused for its length comes again.
            state = _Tokenized(pieces, starts[: len(segments) + 1], segments)
            cached.keep(Segments, state, extra_weight + sum(map(_weight_of, segments)))
        report.caches.append(("segments", len(segments) - misses, misses))
        return list(map(_ids_of, segments))


def _texts(pieces: list[str], starts: list[Place]) -> list[_Text]:
    return [
        _Text(tuple(pieces[first : end + bool(end_offset)]), first_offset, end_offset)
        for (first, first_offset), (end, end_offset) in pairwise([*starts, (len(pieces), 0)])
    ]


def _tokenized(text: _Text, encode: Callable[[str], bytes]) -> _Segment:
    parts = list(text.pieces)
    if text.last_offset:
        parts[-1] = parts[-1][: text.last_offset]
    parts[0] = parts[0][text.first_offset :]
    whole = "".join(parts)
    ids = encode(whole)
    # Python keeps the UTF-8 form of a string that native code has read.
    utf8_bytes = 3 * len(whole) if whole is text.pieces[0] and not whole.isascii() else 0
    return _Segment(ids, len(ids) + utf8_bytes + _SEGMENT_BYTES)
