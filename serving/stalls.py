"""Drops clients that stop sending a request or reading a reply."""

import asyncio
import mmap
from collections.abc import Callable
from enum import Enum, auto
from pathlib import Path

import msgspec

from ..core.errors import Reason, RequestError
from ..core.heap import release_freed_memory
from ..core.settings import MIB
from .budget import REQUESTS_SHARE, Budget

# Time is counted in ticks, so that no client is blamed while the server itself is held up.
_TICK_SECONDS = 0.05
_SECONDS_WHEN_SHORT_OF_ROOM = 2
_SLOWEST_BYTES_A_TIMEOUT = 32 * MIB
_MOST_GROWTH_FOR_KEYLESS_BYTES = 64 * MIB
_TICKS_BETWEEN_LOOKS, _MOST_TICKS_BETWEEN_TRIMS, _MOST_KEPT_BYTES = 10, 100, 32 * MIB


class Patience(Enum):
    WHILE_THERE_IS_ROOM = auto()
    """For a transfer that holds a part of the budget."""
    TIMEOUT = auto()
    ENDLESS = auto()


class Transfer(msgspec.Struct, eq=False):
    """A wait for a client."""

    drop: Callable[[RequestError], None]
    first_tick: int
    size: int | None
    """A large one gets more time. None for a gRPC message that is still arriving."""
    patience: Patience
    is_keyless: bool


class Stalls:
    def __init__(self, budget: Budget, timeout: float) -> None:
        self._budget, self._timeout = budget, timeout
        self._open: set[Transfer] = set()
        self._tick = 0
        self._usual_bytes = self._first_bytes = _resident_bytes()
        """The lowest resident size since the last trim, not counting the budget's bytes."""

    def begin(
        self,
        drop: Callable[[RequestError], None],
        size: int | None,
        patience: Patience,
        is_keyless: bool = False,
    ) -> Transfer:
        self._open.add(transfer := Transfer(drop, self._tick, size, patience, is_keyless))
        return transfer

    def begin_again(self, transfer: Transfer) -> None:
        """For a `drop` that gives its client more time."""
        transfer.first_tick = self._tick
        self._open.add(transfer)

    def end(self, transfer: Transfer) -> None:
        self._open.discard(transfer)

    async def watch(self) -> None:
        budget, refusals = self._budget, 0
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            is_short, refusals = budget.refusals > refusals, budget.refusals
            self._drop_stalled(is_short or budget.held > budget.limit * REQUESTS_SHARE)
            arriving = [one for one in self._open if one.size is None]
            if slow := [one for one in arriving if one.first_tick < self._tick]:
                self._bound_arriving_messages(slow)
            elif self._tick % _TICKS_BETWEEN_LOOKS == 0:
                self._trim_if_bloated()
            self._tick += 1

    def _bound_arriving_messages(self, arriving: list[Transfer]) -> None:
        """gRPC does not say how much of a message has come, so the process's growth must."""
        if self._arriving_past_the_limit(arriving):
            release_freed_memory()  # The growth may be only what earlier messages have freed.
            for transfer in self._arriving_past_the_limit(arriving):
                why = _no_room_without_a_key() if transfer.is_keyless else self._budget.refusal()
                self._drop(transfer, why)

    def _arriving_past_the_limit(self, arriving: list[Transfer]) -> list[Transfer]:
        growth, budget = _resident_bytes() - self._usual_bytes, self._budget
        keyless = [one for one in arriving if one.is_keyless]
        if len(arriving) - len(keyless) > 1 and growth > budget.limit * REQUESTS_SHARE:
            return arriving
        return keyless if growth - budget.held > _MOST_GROWTH_FOR_KEYLESS_BYTES else []

    def _trim_if_bloated(self) -> None:
        """Each thread keeps what it has freed, so waves of stalled clients would add up."""
        beside_budget = _resident_bytes() - self._budget.held
        # A trim in the middle of a burst leaves too high a usual size, so such a size is checked.
        is_high = self._usual_bytes > self._first_bytes + _MOST_KEPT_BYTES
        is_due = is_high and self._tick % _MOST_TICKS_BETWEEN_TRIMS == 0
        if is_due or beside_budget > self._usual_bytes + _MOST_KEPT_BYTES:
            release_freed_memory()
            self._usual_bytes = _resident_bytes() - self._budget.held
        else:
            self._usual_bytes = min(self._usual_bytes, beside_budget)

    def _drop_stalled(self, is_short_of_room: bool) -> None:
        for transfer in [one for one in self._open if one.patience is not Patience.ENDLESS]:
            seconds = self._timeout
            if is_short_of_room and transfer.patience is Patience.WHILE_THERE_IS_ROOM:
                seconds = min(seconds, _SECONDS_WHEN_SHORT_OF_ROOM)
            allowed = seconds * (1 + (transfer.size or 0) / _SLOWEST_BYTES_A_TIMEOUT)
            if (self._tick - transfer.first_tick) * _TICK_SECONDS > allowed:
                message = f"The client stalled for {seconds:g} s (--client-timeout)."
                self._drop(transfer, RequestError(message, None, Reason.CLIENT_STALLED))

    def _drop(self, transfer: Transfer, why: RequestError) -> None:
        self.end(transfer)
        transfer.drop(why)


def _no_room_without_a_key() -> RequestError:
    message = "The server is short of memory for calls that have no key. Retry later."
    return RequestError(message, None, Reason.OVERLOADED)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
