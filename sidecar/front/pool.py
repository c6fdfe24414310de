"""The front's workers: gives each free one a job, and replaces those that die."""

import asyncio
import logging
from functools import partial
from time import monotonic

from ...core.errors import FatalError, Reason, RequestError
from ...core.settings import QueueSettings
from ..ipc.channel import Channel, shared_memory
from ..ipc.frames import (
    Allowance,
    Body,
    Cancel,
    Done,
    Downloaded,
    Follow,
    Heavy,
    ToFront,
    Waiting,
    Warm,
)
from . import metrics
from .backlog import Backlog, Job, overloaded
from .parent_link import ParentLink
from .worker_link import Duty, WorkerLink

log = logging.getLogger(__name__)

_FAILED_STARTS, _FAILED_RENEWALS = 10, 3


class Pool:
    """With several workers, heavy jobs may take all but one, so light jobs never wait long."""

    def __init__(self, parent: ParentLink, size: int, settings: QueueSettings) -> None:
        self._parent, self._size, self._settings = parent, size, settings
        self.backlog = Backlog(settings, size)
        self.workers = list[WorkerLink]()
        self._news: Follow | None = None
        self._failed_starts = self._failed_renewals = 0
        self._closed = False
        self._spawning: set[asyncio.Task[object]] = set()
        metrics.QUEUE_DEPTH.set_function(self.backlog.__len__)
        metrics.WORKERS.set_function(self._warm)

    async def start(self) -> None:
        for _ in range(self._size):
            self._spawn(Duty.SERVING)
        while self._warm() < self._size:
            self.check_starts()
            await asyncio.sleep(0.01)

    async def renew(self) -> bool:
        """Replaces all workers at once, if the new ones get warm. Old ones finish their jobs."""
        self._failed_renewals = 0
        for _ in range(self._size):
            self._spawn(Duty.STANDING_BY)
        while not (is_warm := self._warm(Duty.STANDING_BY) == self._size):
            if self._failed_renewals >= _FAILED_RENEWALS:
                break
            await asyncio.sleep(0.01)
        for worker in self.workers:
            stays = worker.duty is (Duty.STANDING_BY if is_warm else Duty.SERVING)
            worker.duty = Duty.SERVING if stays else Duty.RETIRED
            _dismiss_if_done(worker)
        self._dispatch()
        return is_warm

    def tell_all(self, news: Follow) -> None:
        """Workers that start later get the news too."""
        self._news = news
        for worker in self.workers:
            if worker.pid:
                worker.channel.send(news)

    def close(self, error: RequestError) -> None:
        self._closed = True
        self.fail_all(error)

    def fail_all(self, error: RequestError) -> None:
        for worker in self.workers:
            for job in worker.jobs.values():
                job.fail(error)
        while queued := self.backlog.take(heavy_too=True):
            queued.fail(error)

    async def run(self, job: Job) -> tuple[Done, bytes]:
        if self._closed:
            raise RequestError("The sidecar is stopping.", None, Reason.NOT_READY)
        self.backlog.admit(job)
        try:
            self._dispatch()
            return await job.result
        except asyncio.CancelledError:
            job.left_at = monotonic()
            for worker in self.workers:
                if job.work.id in worker.jobs:
                    worker.channel.send(Cancel(job.work.id))
            raise
        finally:
            self.backlog.release(job)
            job.body = b""  # Its worker has a copy, and may hold the job for a while yet.

    def start_now(self, job: Job) -> bool:
        """Starts a job on its `only_for` worker, if that is free and no request is waiting."""
        if not (self._closed or self.backlog):
            for worker in self.workers:
                if worker.free and worker.pid == job.only_for:
                    worker.start(
                        job, Allowance.FULL if self.may_be_heavy_on([worker]) else Allowance.NONE
                    )
                    return True
        return False

    def may_be_heavy_on(self, some: list[WorkerLink]) -> list[WorkerLink]:
        """Those among `some` that may now be given a heavy job."""
        taken = [worker for worker in self.workers if worker.jobs and worker.may_be_heavy]
        if len(taken) < max(self._size - 1, 1):
            return some
        return [worker for worker in some if worker in taken]

    def end(self, worker: WorkerLink, reason: str) -> None:
        """Kills a worker. Its jobs go back into the queue, unless they have failed."""
        worker.ended_for = reason
        self._parent.kill(worker.pid)

    def check_starts(self) -> None:
        if self._failed_starts >= _FAILED_STARTS:
            raise FatalError("workers keep dying before they are warm. Is memory short?")

    def _dispatch(self) -> None:
        while self.backlog and (free := [worker for worker in self.workers if worker.free]):
            for_heavy = self.may_be_heavy_on(free)
            if (job := self.backlog.take(heavy_too=bool(for_heavy))) is None:
                return
            # The one that worked last is the likeliest to remember the conversation. One with
            # downloads under way comes last, since the job would hold them up.
            worker = max(
                for_heavy if job.heavy else free, key=lambda one: (not one.jobs, one.since)
            )
            if job.heavy or self._size == 1:
                worker.start(job, Allowance.FULL)
            else:
                worker.start(
                    job, Allowance.UNTIL_IT_WAITS if worker in for_heavy else Allowance.NONE
                )

    def _received(self, worker: WorkerLink, head: ToFront, body: Body) -> None:
        if isinstance(head, Warm):
            worker.pid, self._failed_starts = head.id, 0
            if self._news:
                worker.channel.send(self._news)
        elif (job := worker.jobs.get(head.id)) is None:
            return
        elif isinstance(head, Done):
            worker.finish(job)
            if not job.result.done():
                job.answered_by = worker.pid
                job.result.set_result((head, bytes(body)))
            if not job.only_for:
                self.backlog.observe(job, head.was_heavy and self._size > 1, worker.since)
        elif isinstance(head, Heavy):
            worker.finish(job)
            self._defer(job, head.downloads)
        else:
            try:
                self._watch_downloads(worker, job, head)
            except RequestError as error:
                job.fail(error)
                worker.channel.send(Cancel(job.work.id))
        _dismiss_if_done(worker)
        self._dispatch()

    def _defer(self, job: Job, downloads: dict[str, bytes]) -> None:
        if job.only_for:
            job.fail(overloaded("all of its workers but one are busy with heavy requests"))
        if job.result.done():
            return
        metrics.DEFERRED.inc()
        job.heavy, job.work.downloads = True, downloads
        try:
            self.backlog.admit(job)
        except RequestError as error:
            job.fail(error)

    def _watch_downloads(self, worker: WorkerLink, job: Job, head: Waiting | Downloaded) -> None:
        """Raises `RequestError` if the job is to end."""
        if isinstance(head, Waiting):
            worker.set_waiting(job, head.waiting)
            if not head.waiting:
                return
            count = sum(len(one.jobs) - len(one.running) for one in self.workers)
            if count > self._settings.max_queue:
                raise overloaded(f"{count - 1} requests are waiting for media (--max-queue)")
            if monotonic() - job.started > self._settings.render_timeout:
                raise timed_out(self._settings)
        if job.holding and not job.result.done():
            downloaded = head.size if isinstance(head, Downloaded) else 0
            # The worker holds a copy of the body while it waits.
            job.holding.resize(max(2 * len(job.body) + downloaded, job.holding.size))

    def _lost(self, worker: WorkerLink) -> None:
        self.workers.remove(worker)
        if self._closed or (worker.duty is Duty.RETIRED and not worker.jobs):
            return
        reason = worker.ended_for or "died"
        log.warning("Replacing a worker", extra={"fields": {"pid": worker.pid, "reason": reason}})
        metrics.RESTARTS.labels(reason).inc()
        self._failed_starts += not worker.pid and worker.duty is Duty.SERVING
        self._failed_renewals += worker.duty is Duty.STANDING_BY
        for job in worker.jobs.values():
            # Most likely, a job that only waited there is not what ended the worker.
            job.crashes += 1 if job.work.id in worker.running and not worker.ended_for else 0.25
            if job.crashes >= 2 or job.only_for:
                message = "Workers keep dying while they render this request. Is it too large?"
                job.fail(RequestError(message, None, Reason.WORKER_LOST))
            elif not job.result.done():
                self.backlog.put_back(job)
        if worker.duty is not Duty.RETIRED:
            self._spawn(worker.duty)
        self._dispatch()

    def _spawn(self, duty: Duty) -> None:
        if self._failed_starts >= _FAILED_STARTS:
            return
        self.workers.append(worker := WorkerLink(duty))
        received, lost = partial(self._received, worker), partial(self._lost, worker)
        connection = self._parent.fork(shared := shared_memory())
        worker.channel = Channel(ToFront, shared, received, lost)
        loop = asyncio.get_running_loop()
        task = loop.create_task(loop.connect_accepted_socket(lambda: worker.channel, connection))
        self._spawning.add(task)
        task.add_done_callback(self._spawning.discard)

    def _warm(self, duty: Duty = Duty.SERVING) -> int:
        return sum(worker.usable and worker.duty is duty for worker in self.workers)


def _dismiss_if_done(worker: WorkerLink) -> None:
    if worker.duty is Duty.RETIRED and not worker.jobs and worker.pid:
        worker.channel.transport.close()


def timed_out(settings: QueueSettings) -> RequestError:
    seconds = settings.render_timeout
    message = f"Rendering took more than {seconds:g} s. Send less, or raise --render-timeout."
    return RequestError(message, None, Reason.RENDER_TIMEOUT)
