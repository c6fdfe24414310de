"""Tells the front when a job waits for a download, and ends one that is too heavy to run now."""

import resource
from asyncio import CancelledError
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...core.supervision import Supervisor, TooHeavy
from ..ipc.channel import Channel
from ..ipc.frames import Allowance, Downloaded, ToWorker, Waiting, Work

_LIGHT_SECONDS = 0.25


class JobSupervisor(Supervisor):
    def __init__(self, channel: Channel[ToWorker], job: Work) -> None:
        self._channel, self._id, self._allowance = channel, job.id, job.allowance
        self._expected_seconds = 0.0
        self.waits = 0
        """The number of downloads that are under way."""
        self.is_heavy = self.is_cancelled = False

    def expect(self, seconds: float) -> None:
        self._expected_seconds += seconds
        if self._expected_seconds > _LIGHT_SECONDS:
            self.is_heavy = True
            if self._allowance is Allowance.NONE:
                raise TooHeavy

    @contextmanager
    def waiting(self) -> Iterator[None]:
        if self.is_cancelled:
            raise CancelledError
        self.waits += 1
        if self.waits == 1:
            self._channel.send(Waiting(self._id, True))
            if self._allowance is Allowance.UNTIL_IT_WAITS:
                self._allowance = Allowance.NONE
        try:
            yield
        finally:
            self.waits -= 1
            if self.waits == 0:
                self._channel.send(Waiting(self._id, False))

    def downloaded(self, size: int) -> None:
        self._channel.send(Downloaded(self._id, size))

    @contextmanager
    def memory_capped(self, more_bytes: int) -> Iterator[None]:
        """The cap is on the whole process, in which nothing else runs meanwhile."""
        usual, hard = resource.getrlimit(resource.RLIMIT_AS)
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        cap = pages * resource.getpagesize() + more_bytes
        is_lower = usual == resource.RLIM_INFINITY or cap < usual
        resource.setrlimit(resource.RLIMIT_AS, (cap if is_lower else usual, hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, (usual, hard))
