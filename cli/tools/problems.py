"""Tells of a file's bad lines, with one message for all that fail alike."""

import re
import sys
from dataclasses import dataclass
from typing import Self

from ...core.errors import printable
from .saved import Place

_MOST_KINDS_HELD, _MOST_PLACES_SHOWN = 100, 5
_NUMBER = re.compile(r"(?<![\w/-])\d+(?![\w-])")


@dataclass(slots=True)
class _Kind:
    problem: str
    first_places: list[Place]
    count: int = 0


class Problems:
    """A context manager, which prints the messages on standard error when it ends."""

    def __init__(self) -> None:
        self._kinds: dict[str, _Kind] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._print()

    def add(self, place: Place, problem: str) -> None:
        """Problems that differ only in their numbers, such as a column, are alike."""
        if len(self._kinds) > _MOST_KINDS_HELD:
            self._print()
        kind = self._kinds.setdefault(_NUMBER.sub("", problem), _Kind(problem, []))
        kind.count += 1
        if kind.count <= _MOST_PLACES_SHOWN:
            kind.first_places.append(place)

    def _print(self) -> None:
        for kind in self._kinds.values():
            first, *others = kind.first_places
            message = f"{first}: {kind.problem}"
            if others:
                places = "; ".join(one.in_file for one in others)
                more = "; ..." * (kind.count > _MOST_PLACES_SHOWN)
                message += f" [{kind.count:,} requests alike; also {places}{more}]"
            print(printable(message), file=sys.stderr)
        self._kinds.clear()
