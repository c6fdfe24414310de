"""What the front knows of one worker."""

from enum import Enum, auto
from time import monotonic

from ..ipc.channel import Channel
from ..ipc.frames import Allowance, ToFront
from .backlog import Job


class Duty(Enum):
    """When the models change, new workers stand by until all are warm. The old ones then retire."""

    STANDING_BY = auto()
    SERVING = auto()
    RETIRED = auto()


class WorkerLink:
    channel: Channel[ToFront]

    def __init__(self, duty: Duty) -> None:
        self.duty = duty
        self.pid = 0
        """0 until the worker has warmed up."""
        self.jobs: dict[int, Job] = {}
        self.running: dict[int, Job] = {}
        """The jobs that are not waiting for a download. A worker with none is free."""
        self.since = 0.0
        """When it last began, or went back to, a job."""
        self.ended_for = ""
        """Why the front has had it killed."""

    @property
    def usable(self) -> bool:
        return bool(self.pid) and not self.ended_for

    @property
    def free(self) -> bool:
        return not (self.running or self.ended_for) and self.duty is Duty.SERVING and self.pid > 0

    @property
    def current(self) -> Job | None:
        return next(iter(self.running.values()), None)

    @property
    def may_be_heavy(self) -> bool:
        return any(job.work.allowance for job in self.jobs.values())

    def start(self, job: Job, allowance: Allowance) -> None:
        job.work.allowance = allowance
        self.jobs[job.work.id] = self.running[job.work.id] = job
        job.started = self.since = monotonic()
        job.seconds = 0
        # Another job, which waits for a download, may still need the shared memory.
        self.channel.send(job.work, job.body, may_share=len(self.jobs) == 1)

    def set_waiting(self, job: Job, waiting: bool) -> None:
        self._charge_current()
        if not waiting:
            # It goes first, because it runs before any job that the worker has not read yet.
            self.running = {job.work.id: job} | self.running
            return
        self.running.pop(job.work.id, None)
        if job.work.allowance is Allowance.UNTIL_IT_WAITS:
            job.work.allowance = Allowance.NONE

    def finish(self, job: Job) -> None:
        self._charge_current()
        del self.jobs[job.work.id]
        self.running.pop(job.work.id, None)

    def _charge_current(self) -> None:
        began, self.since = self.since, monotonic()
        if job := self.current:
            job.seconds += self.since - began
