"""Tokenizes a text in segments, and only those that the conversation's last text did not have."""

from bisect import bisect_left
from collections.abc import Callable
from operator import attrgetter

import msgspec

from ....core.results import Report
from ..memory.compare import equal_items
from ..memory.trails import Trail
from .cuts import Cuts

_SEGMENT_BYTES = 250
_ids_of, _weight_of = attrgetter("ids"), attrgetter("weight")
Place = tuple[int, int]
"""A piece's index, and an offset in it."""


class _Segment(msgspec.Struct):
    pieces: list[str]
    first_offset: int
    last_offset: int
    """Where it ends in its last piece, or 0 if it takes all of that."""
    ids: bytes
    weight: int

    def is_of(self, pieces: list[str], first_offset: int, last_offset: int) -> bool:
        offsets = first_offset, last_offset
        return (self.first_offset, self.last_offset) == offsets and self.pieces == pieces


class _Tokenized(msgspec.Struct):
    pieces: list[str]
    starts: list[Place]
    segments: list[_Segment]


class Segments:
    def __init__(self, cuts: Cuts) -> None:
        self._cuts = cuts

    def encode(
        self,
        pieces: list[str],
        encode: Callable[[str], bytes],
        most_bytes: float,
        extra_weight: int,
        trail: Trail,
        report: Report,
    ) -> list[bytes]:
        """Each segment's IDs. It stops once the new ones alone are over `most_bytes`."""
        last: _Tokenized = trail.recall(self) or _Tokenized([], [(0, 0)], [])
        shared = equal_items(pieces, last.pieces)
        kept = max(bisect_left(last.starts, (shared, 0)) - 1, 0)
        starts, segments = last.starts[: kept + 1], last.segments[:kept]
        for index in range(starts[-1][0] + 1 if kept else 0, len(pieces)):
            if (offset := self._cuts.early_in(pieces[index])) >= 0 and (index or offset):
                starts.append((index, offset))
        moved = {_sample(segment.pieces): segment for segment in last.segments[kept:]}
        misses = 0
        ends = [*starts[kept + 1 :], (len(pieces), 0)]
        for (first, first_offset), (end, end_offset) in zip(starts[kept:], ends, strict=True):
            own = pieces[first : end + bool(end_offset)]
            segment = moved.get(_sample(own))
            if not segment or not segment.is_of(own, first_offset, end_offset):
                segment = _tokenized(own, first_offset, end_offset, encode)
                misses += 1
                most_bytes -= len(segment.ids)
            segments.append(segment)
            if most_bytes < 0:
                break
        else:
            weight = extra_weight + sum(map(_weight_of, segments))
            trail.keep(self, _Tokenized(pieces, starts, segments), weight)
        report.caches.append(("segments", len(segments) - misses, misses))
        return list(map(_ids_of, segments))


def _sample(pieces: list[str]) -> tuple[int, str]:
    return len(pieces[0]), pieces[0][-64:]  # Hashing it all would cost more.


def _tokenized(
    pieces: list[str], first_offset: int, last_offset: int, encode: Callable[[str], bytes]
) -> _Segment:
    parts = pieces.copy()
    if last_offset:
        parts[-1] = parts[-1][:last_offset]
    parts[0] = parts[0][first_offset:]
    text = "".join(parts)
    ids = encode(text)
    # Python keeps the UTF-8 form of a string that native code has read.
    utf8_bytes = 3 * len(text) if text is pieces[0] and not text.isascii() else 0
    return _Segment(pieces, first_offset, last_offset, ids, len(ids) + utf8_bytes + _SEGMENT_BYTES)
