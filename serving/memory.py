"""The memory of a server with all of its processes. Prometheus's own series have only the first."""

import threading
from contextlib import suppress
from math import inf
from time import monotonic

import psutil  # type: ignore[import-untyped]
from prometheus_client import Gauge

_MEMORY = Gauge("tokenside_memory_bytes", "The PSS of all of the server's processes")
_FRESH_SECONDS = 10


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
