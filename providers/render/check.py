"""Holds an answer against the stock path's, and finds the fast paths that made it differ."""

import asyncio
from collections.abc import Awaitable, Callable, Set
from dataclasses import dataclass
from time import time
from typing import Literal

from ...core.fast_paths import FAST_PATHS

Render = Callable[[Set[str]], Awaitable[object]]
"""Renders one request with these fast paths, and gives an outcome that `==` can compare."""


@dataclass(frozen=True, slots=True)
class Answer:
    outcome: object
    paths: Set[str]
    """The fast paths that were on for it."""
    began_at: float
    """By the wall clock."""


@dataclass(frozen=True, slots=True)
class Verdict:
    result: Literal["same", "different", "unknown"]
    paths_at_fault: tuple[str, ...] = ()


async def judge(
    answer: Answer, render: Render, may_differ: Callable[[], bool] = lambda: False
) -> Verdict:
    """`may_differ` tells whether a difference would prove nothing for this request."""
    stock = await render(frozenset())
    if answer.outcome == stock:
        return Verdict("same")
    new_minute = time() // 60 != answer.began_at // 60
    if may_differ():
        return Verdict("unknown")
    paths = tuple(path for path in FAST_PATHS if path in answer.paths)
    at_fault = await _paths_that_differ(paths, render, stock)
    if not at_fault:
        # The difference does not come again. A prompt that holds the time would explain that:
        # one with the date or the minute only if that has just changed, one with seconds always.
        if new_minute:
            return Verdict("unknown")
        await asyncio.sleep(1)
    if await render(frozenset()) != stock:
        return Verdict("unknown")
    return Verdict("different", at_fault or paths)


async def _paths_that_differ(
    paths: tuple[str, ...], render: Render, stock: object
) -> tuple[str, ...]:
    """Switches the paths on one by one, and keeps on those that change nothing."""
    sound: set[str] = set()
    for path in paths:
        if await render(sound | {path}) == stock:
            sound.add(path)
    return tuple(path for path in paths if path not in sound)
