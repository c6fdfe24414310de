"""Measures a server's memory: how far its process has grown, and all its processes together."""

import mmap
import threading
from contextlib import suppress
from math import inf
from pathlib import Path
from time import monotonic

import psutil  # type: ignore[import-untyped]
from prometheus_client import Gauge

from ..core.heap import release_freed_memory
from .budget import Budget

_MEMORY = Gauge("tokenside_memory_bytes", "The PSS of all of the server's processes")
_FRESH_SECONDS = 10
_SECONDS_BETWEEN_TRIMS, _MOST_KEPT_BYTES = 0.25, 32 << 20


class Growth:
    """Libraries hold memory for clients that the budget cannot count, such as gRPC's buffers."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._trimmed_at = budget, -inf
        self._usual_bytes = _resident_bytes()
        self.is_bloated = False
        self.bytes = 0
        """How far the process is above its usual size, with what the budget holds."""

    def measure(self, clock: float, is_quiet: bool) -> None:
        """Tells the budget too. A size counts as usual once it outlasts a trim in a quiet time."""
        budget = self._budget
        self.is_bloated = _resident_bytes() - budget.held > self._usual_bytes + _MOST_KEPT_BYTES
        if is_trimmed := self.is_bloated and clock > self._trimmed_at + _SECONDS_BETWEEN_TRIMS:
            release_freed_memory()
            self._trimmed_at = clock
        uncounted = _resident_bytes() - budget.held - self._usual_bytes
        if is_trimmed and is_quiet and not budget.held_by_large:
            self._usual_bytes += uncounted // 16  # Slowly, since a burst may be under way.
        self._usual_bytes += min(uncounted, 0)
        self.bytes, budget.uncounted = uncounted + budget.held, max(uncounted, 0)


class MemoryGauge:
    def __init__(self) -> None:
        self._measured_at = -inf

    def refresh_soon(self) -> None:
        """In a thread, as it takes tens of milliseconds. So a scrape gets the last one's figure."""
        if monotonic() > self._measured_at + _FRESH_SECONDS:
            self._measured_at = monotonic()
            threading.Thread(target=measure_memory, daemon=True).start()


def measure_memory() -> None:
    total, own = 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):  # It has just ended.
            total += process.memory_full_info().pss
    _MEMORY.set(total)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
