"""The bounded queue of jobs that wait for a worker."""

import asyncio
from time import monotonic

import msgspec

from ..core.errors import Reason, RequestError
from ..core.settings import MIB, QueueSettings
from . import metrics
from .frames import Done, Work


class Job(msgspec.Struct, eq=False):
    work: Work
    body: bytes
    conversation: int
    heavy: bool
    deadline: float | None
    result: asyncio.Future[tuple[Done, bytes]] = msgspec.field(default_factory=asyncio.Future)
    arrived: float = msgspec.field(default_factory=monotonic)
    started: float = 0
    crashes: float = 0
    """Workers that were lost while they had it. One that it only waited on counts for less."""
    answered_by: int = 0
    """A worker's process ID."""
    only_for: int = 0
    """The process ID of the one worker that can do it, if there is only one."""


class Backlog:
    """Two lanes, oldest first, so that light jobs can pass heavy ones that have to wait."""

    def __init__(self, settings: QueueSettings, workers: int) -> None:
        self._settings = settings
        self._workers = (workers, max(1, workers - 1))
        self._lanes: tuple[dict[Job, None], ...] = ({}, {})  # Ordered sets: light, heavy.
        self._seconds = [0.0, 0.0]  # A job's time in each lane, as a moving average.
        self.bytes = 0
        """Of all admitted jobs, until they are answered: a retry needs the body."""

    def __len__(self) -> int:
        return len(self._lanes[0]) + len(self._lanes[1])

    def admit(self, job: Job) -> None:
        settings, ahead = self._settings, len(self._lanes[job.heavy])
        # Heavy jobs may take only half, or they would crowd out the light ones.
        share = 0.5 if job.heavy else 1
        if len(self) >= settings.max_queue or ahead >= settings.max_queue * share:
            raise overloaded(f"{len(self)} requests are waiting (--max-queue)")
        if self.bytes and self.bytes + len(job.body) > settings.max_queue_mb * MIB * share:
            raise overloaded(f"it holds {self.bytes / MIB:.0f} MiB of requests (--max-queue-mb)")
        if ahead and job.deadline:
            wait = (ahead / self._workers[job.heavy] + 2) * self._seconds[job.heavy]
            if job.arrived + wait > job.deadline:
                raise overloaded(f"the wait of about {wait:.2f} s is past the call's deadline")
        self.bytes += len(job.body)
        self._lanes[job.heavy][job] = None

    def put_back(self, job: Job) -> None:
        lane = self._lanes[job.heavy]
        rest = dict(lane)
        lane.clear()
        lane.update({job: None} | rest)

    def release(self, job: Job) -> None:
        """Ends an admitted job, wherever it is."""
        self.bytes -= len(job.body)
        if self._lanes[job.heavy].pop(job, True) is None:
            metrics.SKIPPED.inc()

    def take(self, heavy_too: bool) -> Job | None:
        while heads := [next(iter(lane)) for lane in self._lanes[: 1 + heavy_too] if lane]:
            job = min(heads, key=lambda head: head.arrived)
            del self._lanes[job.heavy][job]
            # gRPC is about to cancel a job that is past its deadline.
            if not job.result.done() and (job.deadline is None or job.deadline > monotonic()):
                return job
            metrics.SKIPPED.inc()
        return None

    def observe(self, job: Job, seconds: float) -> None:
        self._seconds[job.heavy] += (seconds - self._seconds[job.heavy]) / 8


def overloaded(why: str) -> RequestError:
    return RequestError(
        f"The sidecar is overloaded: {why}. Retry later, or add workers or replicas.",
        reason=Reason.OVERLOADED,
    )
