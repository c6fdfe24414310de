"""Finds which earlier prompts had the text that a prompt failed to reuse, wherever they had it."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_WINDOW = 16
"""Text is recognized by runs of this many tokens."""
_STRIDE = 8
"""Only one window in this many is stored. All are looked up, so a shift hides nothing."""
_SLOT_BITS = 23
_SCATTER = np.uint64(0x9E3779B97F4A7C15)


class Known(NamedTuple):
    tokens: int
    start: int
    prompt: int
    """The one that had the most of them."""


class SeenText:
    """A table of 64 MB, in which a new window takes the place of an old one with its slot."""

    def __init__(self) -> None:
        self._slots = np.zeros(1 << _SLOT_BITS, [("check", np.uint32), ("prompt", np.uint32)])

    def add(
        self,
        prompt: int,
        tokens: "array[int]",
        scopes: tuple[int, int],
        shares_the_prefix: Callable[[int], bool],
    ) -> tuple[Known | None, Known | None]:
        """Gives what is known from prompts that share its cached prefix, and what from others.

        Text is stored under each of `scopes`, a narrow and a wide one. A window remembers only its
        last prompt, so under the wide one alone two tenants would hide each other's.
        """
        if len(tokens) < _WINDOW:
            return None, None
        windows = _window_hashes(tokens)
        narrow, wide = (self._exchange(windows, scope, prompt) for scope in scopes)
        owners = np.where(narrow >= 0, narrow, wide)
        places = np.flatnonzero(owners >= 0)
        owners = owners[places]
        sharing = [one for one in np.unique(owners).tolist() if shares_the_prefix(one)]
        shares = np.isin(owners, sharing)
        return _known(places[shares], owners[shares]), _known(places[~shares], owners[~shares])

    def _exchange(self, windows: np.ndarray, scope: int, prompt: int) -> np.ndarray:
        """Stores the windows, and gives each one's last prompt, or -1."""
        hashes = (windows ^ np.uint64(scope)) * _SCATTER
        slots = (hashes >> np.uint64(64 - _SLOT_BITS)).astype(np.intp)
        checks = hashes.astype(np.uint32) | np.uint32(1)
        found = self._slots[slots]
        self._slots["check"][slots[::_STRIDE]] = checks[::_STRIDE]
        self._slots["prompt"][slots[::_STRIDE]] = prompt
        return np.where(found["check"] == checks, found["prompt"].astype(np.int64), -1)


def _known(places: np.ndarray, owners: np.ndarray) -> Known | None:
    if not len(places):
        return None
    covered = int(np.minimum(np.diff(places), _WINDOW).sum()) + _WINDOW
    prompts, votes = np.unique(owners, return_counts=True)
    return Known(covered, int(places[0]), int(prompts[votes.argmax()]))


def _window_hashes(tokens: "array[int]") -> np.ndarray:
    """Each round joins two halves, so that a hash covers twice as many tokens."""
    hashes, covered = np.frombuffer(tokens, np.uint32).astype(np.uint64), 1
    while covered < _WINDOW:
        hashes = (hashes[:-covered] * _SCATTER + hashes[covered:]) * _SCATTER
        hashes ^= hashes >> np.uint64(32)
        covered *= 2
    return hashes
