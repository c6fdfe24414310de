"""Drops clients that stop sending a request or reading a reply."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

import msgspec

from ..core.errors import Reason, RequestError
from ..core.settings import MIB
from .budget import REQUESTS_SHARE, Budget
from .memory import Growth

# Time is counted in ticks, so that no client is blamed while the server itself is held up.
_TICK_SECONDS, _TICK_SECONDS_UNDER_PRESSURE = 0.05, 0.01
_MOST_IDLE_SECONDS = 0.5
_SECONDS_WHEN_SHORT_OF_ROOM = 2
_SLOWEST_BYTES_A_TIMEOUT = 32 * MIB
_MOST_GROWTH_FOR_KEYLESS_BYTES, _NEGLIGIBLE_BYTES = 64 * MIB, MIB
_SECONDS_FOR_A_PROBE = 0.5


class Patience(Enum):
    WHILE_THERE_IS_ROOM = auto()
    """For a transfer that holds a part of the budget."""
    TIMEOUT = auto()
    ENDLESS = auto()


class Transfer(msgspec.Struct, eq=False):
    """A wait for a client."""

    drop: Callable[[RequestError], None]
    began: float
    size: int | None
    """A large one gets more time. None for a gRPC message that is still arriving."""
    patience: Patience
    is_keyless: bool
    uncounted_before: int
    """The budget's `uncounted` bytes as the wait began."""


class Stalls:
    def __init__(self, budget: Budget, timeout: float) -> None:
        self._budget, self._timeout = budget, timeout
        self._open: dict[Transfer, None] = {}
        """The oldest first."""
        self._clock, self._growth = 0.0, Growth(budget)
        self._message_began = asyncio.Event()

    def begin(
        self,
        drop: Callable[[RequestError], None],
        size: int | None,
        patience: Patience,
        is_keyless: bool = False,
    ) -> Transfer:
        transfer = Transfer(drop, self._clock, size, patience, is_keyless, self._budget.uncounted)
        self._open[transfer] = None
        if size is None:
            self._message_began.set()
        return transfer

    def begin_again(self, transfer: Transfer) -> None:
        """For a `drop` that gives its client more time."""
        transfer.began = self._clock
        self._open[transfer] = None

    def end(self, transfer: Transfer) -> None:
        self._open.pop(transfer, None)

    async def watch(self) -> None:
        budget, refusals = self._budget, 0
        while True:
            await self._until_there_is_work()
            is_pressed = self._growth.bytes > budget.limit / 4
            tick = _TICK_SECONDS_UNDER_PRESSURE if is_pressed else _TICK_SECONDS
            await asyncio.sleep(tick)
            is_short, refusals = budget.refusals > refusals, budget.refusals
            self._drop_stalled(is_short or budget.held > budget.limit * REQUESTS_SHARE)
            arriving = [one for one in self._open if one.size is None and one.began < self._clock]
            self._growth.measure(self._clock, is_quiet=not arriving)
            for transfer in self._past_the_limit(arriving):
                self._drop(transfer, budget.refusal())
            self._clock += tick

    async def _until_there_is_work(self) -> None:
        """Idle ticks would take 1% of a core. Only a gRPC message can cost memory unseen."""
        if not (self._open or self._growth.is_bloated):
            with suppress(TimeoutError):
                async with asyncio.timeout(_MOST_IDLE_SECONDS):
                    await self._message_began.wait()
        self._message_began.clear()

    def _past_the_limit(self, arriving: list[Transfer]) -> list[Transfer]:
        """gRPC does not say how much of a message has come, so the process's growth must."""
        requests = [one for one in arriving if not one.is_keyless]
        keyless = [one for one in arriving if one.is_keyless]
        blamed = [one for one in keyless if self._is_to_blame(one, bool(requests))]
        if self._growth.bytes <= self._budget.limit * REQUESTS_SHARE:
            return blamed
        # One large call may pass the budget, and the newest is the least likely to have stalled.
        return blamed + (requests if self._budget.held_by_large else requests[:-1])

    def _is_to_blame(self, keyless: Transfer, requests_arrive: bool) -> bool:
        """A health probe is spared briefly if the growth came before it, or may be a request's."""
        excess = self._budget.uncounted - _MOST_GROWTH_FOR_KEYLESS_BYTES
        has_grown = self._budget.uncounted > keyless.uncounted_before + _NEGLIGIBLE_BYTES
        is_late = self._clock - keyless.began > _SECONDS_FOR_A_PROBE
        is_suspect = is_late or (has_grown and not requests_arrive)
        return excess > (0 if is_suspect else self._budget.limit)

    def _drop_stalled(self, is_short_of_room: bool) -> None:
        for transfer in [one for one in self._open if one.patience is not Patience.ENDLESS]:
            seconds = self._timeout
            if is_short_of_room and transfer.patience is Patience.WHILE_THERE_IS_ROOM:
                seconds = min(seconds, _SECONDS_WHEN_SHORT_OF_ROOM)
            allowed = seconds * (1 + (transfer.size or 0) / _SLOWEST_BYTES_A_TIMEOUT)
            if self._clock - transfer.began > allowed:
                message = f"The client stalled for {seconds:g} s (--client-timeout)."
                self._drop(transfer, RequestError(message, None, Reason.CLIENT_STALLED))

    def _drop(self, transfer: Transfer, why: RequestError) -> None:
        self.end(transfer)
        transfer.drop(why)
