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
from .budget import Budget

# Time is counted in ticks, so that no client is blamed while the server itself is held up.
_TICK_SECONDS = 0.05
_SECONDS_WHEN_SHORT_OF_ROOM = 2
_SLOWEST_BYTES_A_TIMEOUT = 32 * MIB
_MOST_GROWTH_FOR_KEYLESS_BYTES = 32 * MIB
_TICKS_BETWEEN_TRIMS, _MOST_KEPT_BYTES = 10, 128 * MIB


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
        self._tick = self._bytes_after_trim = self._usual_bytes = 0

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
            self._drop_stalled(is_short or budget.held > budget.limit * 3 // 4)
            slow = [one for one in self._open if one.size is None and one.first_tick < self._tick]
            await self._bound_arriving_messages(slow)
            if self._tick % _TICKS_BETWEEN_TRIMS == 0:
                self._trim_if_bloated(bool(slow))
            self._tick += 1

    async def _bound_arriving_messages(self, arriving: list[Transfer]) -> None:
        """gRPC does not say how much of a message has come, so the process's growth must."""
        budget = self._budget
        if not (arriving and self._usual_bytes):
            self._usual_bytes = _resident_bytes() - budget.held
            return
        growth = _resident_bytes() - self._usual_bytes
        keyless = [one for one in arriving if one.is_keyless]
        if len(arriving) - len(keyless) > 1 and growth > budget.limit:
            dropped, why, self._usual_bytes = arriving, budget.refusal(), 0
        elif keyless and growth - budget.held > _MOST_GROWTH_FOR_KEYLESS_BYTES:
            message = "The server is short of memory for calls that have no key. Retry later."
            dropped, why = keyless, RequestError(message, None, Reason.OVERLOADED)
        else:
            return
        for transfer in dropped:
            self._drop(transfer, why)
        await asyncio.sleep(_TICK_SECONDS)
        release_freed_memory()

    def _trim_if_bloated(self, messages_are_arriving: bool) -> None:
        """Each thread keeps what it has freed, so waves of stalled clients would add up."""
        beside_budget = _resident_bytes() - self._budget.held
        if beside_budget > self._bytes_after_trim + _MOST_KEPT_BYTES:
            release_freed_memory()
            if not messages_are_arriving:  # Or their memory would be kept once it is freed.
                self._bytes_after_trim = _resident_bytes() - self._budget.held
        else:
            self._bytes_after_trim = min(self._bytes_after_trim, beside_budget)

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


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
