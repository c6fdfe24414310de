"""The bounded queue of jobs that wait for a worker."""

import asyncio
from collections import deque
from time import monotonic

import msgspec

from ...core.errors import Reason, RequestError
from ...core.settings import QueueSettings
from ...serving.budget import Holding
from ..ipc.frames import Done, Work
from . import metrics

_RECENT_JOBS, _RECENT_SECONDS = 9, 10


class Job(msgspec.Struct, eq=False):
    work: Work
    body: bytes
    holding: Holding | None
    """The call's part of the memory budget."""
    deadline: float | None
    heavy: bool = False
    result: asyncio.Future[tuple[Done, bytes]] = msgspec.field(default_factory=asyncio.Future)
    arrived: float = msgspec.field(default_factory=monotonic)
    started: float = 0
    seconds: float = 0
    """The time that the worker has spent on the job, apart from waiting for downloads."""
    left_at: float = 0
    """When the caller gave up on the job, or 0."""
    crashes: float = 0
    """How many workers died with the job. One on which it only waited counts for a quarter."""
    answered_by: int = 0
    """The process ID of the worker that finished the job."""
    only_for: int = 0
    """The process ID of the one worker that can do it, if there is only one."""

    def fail(self, error: RequestError) -> None:
        if not self.result.done():
            self.result.set_exception(error)


class Backlog:
    """Two lanes, oldest first, so that light jobs can pass heavy ones that have to wait."""

    def __init__(self, settings: QueueSettings, workers: int) -> None:
        self._settings = settings
        self._workers = (workers, max(1, workers - 1))
        self._lanes: tuple[dict[Job, None], ...] = ({}, {})  # Ordered sets: light, heavy.
        self._recent = [deque[tuple[float, float]](maxlen=_RECENT_JOBS) for _ in self._lanes]
        """When each lane's last jobs ended, and what they took."""

    def __len__(self) -> int:
        return len(self._lanes[0]) + len(self._lanes[1])

    def admit(self, job: Job) -> None:
        settings, ahead = self._settings, len(self._lanes[job.heavy])
        # Heavy jobs may take only half, or they would crowd out the light ones.
        share = 0.5 if job.heavy else 1
        if len(self) >= settings.max_queue or ahead >= settings.max_queue * share:
            raise overloaded(f"{len(self)} requests are waiting (--max-queue)")
        if ahead and job.deadline:
            wait = (ahead / self._workers[job.heavy] + 2) * self._usual_seconds(job)
            if job.arrived + wait > job.deadline:
                raise overloaded(f"the wait of about {wait:.2f} s is past the call's deadline")
        self._lanes[job.heavy][job] = None

    def put_back(self, job: Job) -> None:
        lane = self._lanes[job.heavy]
        rest = dict(lane)
        lane.clear()
        lane.update({job: None} | rest)

    def release(self, job: Job) -> None:
        """Ends an admitted job, wherever it is."""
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

    def oldest_light(self) -> Job | None:
        return next(iter(self._lanes[0]), None)

    def observe(self, job: Job, was_heavy: bool, now: float) -> None:
        self._recent[job.heavy or was_heavy].append((now, job.seconds))

    def _usual_seconds(self, job: Job) -> float:
        """The median of recent jobs, so that a few slow ones get no call refused."""
        since = job.arrived - _RECENT_SECONDS
        slowest = sorted([-seconds for at, seconds in self._recent[job.heavy] if at > since])
        return -slowest[_RECENT_JOBS // 2] if len(slowest) > _RECENT_JOBS // 2 else 0


def overloaded(why: str) -> RequestError:
    return RequestError(
        f"The sidecar is overloaded: {why}. Retry later, or add workers or replicas.",
        reason=Reason.OVERLOADED,
    )
