"""The front's workers: gives each free one a job, and replaces those that die or hang."""

import asyncio
import logging
from collections import OrderedDict
from functools import partial
from operator import attrgetter
from time import monotonic

from ..core.errors import FatalError, Reason, RequestError
from ..core.settings import QueueSettings
from . import metrics
from .backlog import Backlog, Job, overloaded
from .frames import Cancel, Channel, Done, ToFront, Waiting, Warm, shared_memory
from .parent_link import ParentLink

log = logging.getLogger(__name__)
_WATCH_SECONDS = 0.1
_FAILED_STARTS = 10
_CONVERSATIONS = 50_000
_since = attrgetter("since")


class _Worker:
    channel: Channel[ToFront]

    def __init__(self, slot: int) -> None:
        self.slot = slot
        self.pid = 0
        """Set once it is warm."""
        self.jobs: dict[int, Job] = {}
        self.running: dict[int, Job] = {}
        """The jobs that are not waiting for a download. A worker with none is free."""
        self.since = 0.0
        """When it last began, or went back to, a job."""
        self.stuck = False

    @property
    def free(self) -> bool:
        return bool(self.pid) and not (self.running or self.stuck)

    def start(self, job: Job) -> None:
        job.work.may_share = not self.jobs
        self.jobs[job.work.id] = self.running[job.work.id] = job
        job.started = self.since = monotonic()
        self.channel.send(job.work, (job.body,), job.work.may_share)


class Pool:
    def __init__(self, parent: ParentLink, size: int, settings: QueueSettings) -> None:
        self._parent, self._size, self._settings = parent, size, settings
        self.backlog = Backlog(settings, size)
        self._workers: dict[int, _Worker] = {}
        self._slots = OrderedDict[int, int]()
        """By conversation, the worker that had its last request."""
        self._failed_starts = 0
        self._closed = False
        self._spawning: set[asyncio.Task[object]] = set()
        metrics.QUEUE_DEPTH.set_function(self.backlog.__len__)
        metrics.QUEUE_BYTES.set_function(lambda: self.backlog.bytes)
        metrics.WORKERS.set_function(self._warm)

    async def start(self) -> None:
        for slot in range(self._size):
            self._spawn(slot)
        while self._warm() < self._size:
            self._check_starts()
            await asyncio.sleep(0.01)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            self._check_starts()
            limit = monotonic() - self._settings.render_timeout
            for worker in self._workers.values():
                if worker.running and worker.since < limit and not worker.stuck:
                    self._end_stuck(worker)

    def close(self, error: RequestError) -> None:
        """Fails every job that is left."""
        self._closed = True
        for worker in self._workers.values():
            for job in worker.jobs.values():
                _fail(job, error)
        while queued := self.backlog.take(heavy_too=True):
            _fail(queued, error)

    async def run(self, job: Job) -> tuple[Done, bytes]:
        if self._closed:
            raise RequestError("The sidecar is stopping.", None, Reason.NOT_READY)
        self.backlog.admit(job)
        try:
            self._dispatch()
            return await job.result
        except asyncio.CancelledError:
            for worker in self._workers.values():
                if job.work.id in worker.jobs:
                    worker.channel.send(Cancel(job.work.id))
            raise
        finally:
            self.backlog.release(job)

    def start_now(self, job: Job) -> bool:
        """Starts a job on its `only_for` worker, if that is free and no request is waiting."""
        if not (self._closed or self.backlog):
            for worker in self._workers.values():
                if worker.free and worker.pid == job.only_for:
                    worker.start(job)
                    return True
        return False

    def _dispatch(self) -> None:
        workers = self._workers.values()
        while self.backlog and (free := [w for w in workers if w.free]):
            # With several workers, the first is kept for light jobs.
            for_heavy = [worker for worker in free if worker.slot or self._size == 1]
            job = self.backlog.take(heavy_too=bool(for_heavy))
            if job is None:
                return
            fitting = for_heavy if job.heavy else free
            self._choose(job, fitting).start(job)

    def _choose(self, job: Job, fitting: list[_Worker]) -> _Worker:
        """The worker that knows the conversation, or else the one whose CPU caches are warmest."""
        usual = self._workers.get(self._slots.pop(job.conversation, -1))
        worker = usual if usual in fitting else max(fitting, key=_since)
        assert worker
        if job.conversation:
            self._slots[job.conversation] = worker.slot
            if len(self._slots) > _CONVERSATIONS:
                self._slots.popitem(last=False)
        return worker

    def _received(self, worker: _Worker, head: ToFront, body: memoryview) -> None:
        if isinstance(head, Warm):
            worker.pid, self._failed_starts = head.id, 0
        elif (job := worker.jobs.get(head.id)) is None:
            return
        elif isinstance(head, Waiting):
            self._set_waiting(worker, job, head.waiting)
        else:
            del worker.jobs[head.id]
            worker.running.pop(head.id, None)
            now = monotonic()
            if not job.only_for:
                self.backlog.observe(job, now - worker.since)
            worker.since = now
            if not job.result.done():
                job.answered_by = worker.pid
                job.result.set_result((head, bytes(body)))
        self._dispatch()

    def _set_waiting(self, worker: _Worker, job: Job, waiting: bool) -> None:
        worker.since = monotonic()
        if not waiting:
            # First, because it runs before a job that the worker has not read yet.
            worker.running = {job.work.id: job} | worker.running
            return
        worker.running.pop(job.work.id, None)
        count = sum(len(w.jobs) - len(w.running) for w in self._workers.values())
        if count > self._settings.max_queue:
            _fail(job, overloaded(f"{count - 1} requests are waiting for media (--max-queue)"))
            worker.channel.send(Cancel(job.work.id))

    def _end_stuck(self, worker: _Worker) -> None:
        seconds = self._settings.render_timeout
        message = f"Rendering took more than {seconds:g} s. Send less, or raise --render-timeout."
        _fail(
            next(iter(worker.running.values())), RequestError(message, None, Reason.RENDER_TIMEOUT)
        )
        worker.stuck = True
        self._parent.kill(worker.pid)

    def _lost(self, worker: _Worker) -> None:
        if self._closed:
            return
        reason = "timeout" if worker.stuck else "died"
        log.warning("Replacing a worker", extra={"fields": {"pid": worker.pid, "reason": reason}})
        metrics.RESTARTS.labels(reason).inc()
        self._failed_starts += not worker.pid
        for job in worker.jobs.values():
            # Most likely, a job that only waited there is not what ended the worker.
            job.crashes += 1 if job.work.id in worker.running and not worker.stuck else 0.25
            if job.crashes >= 2 or job.only_for:
                message = "Workers keep dying while they render this request. Is it too large?"
                _fail(job, RequestError(message, None, Reason.WORKER_LOST))
            elif not job.result.done():
                self.backlog.put_back(job)
        self._spawn(worker.slot)
        self._dispatch()

    def _spawn(self, slot: int) -> None:
        worker = self._workers[slot] = _Worker(slot)
        if self._failed_starts >= _FAILED_STARTS:
            return
        shared = shared_memory()
        connection = self._parent.fork(shared)
        worker.channel = Channel(
            ToFront, shared, partial(self._received, worker), partial(self._lost, worker)
        )
        loop = asyncio.get_running_loop()
        task = loop.create_task(loop.connect_accepted_socket(lambda: worker.channel, connection))
        self._spawning.add(task)
        task.add_done_callback(self._spawning.discard)

    def _warm(self) -> int:
        return sum(bool(worker.pid) for worker in self._workers.values())

    def _check_starts(self) -> None:
        if self._failed_starts >= _FAILED_STARTS:
            raise FatalError("workers keep dying before they are warm. Is memory short?")


def _fail(job: Job, error: RequestError) -> None:
    if not job.result.done():
        job.result.set_exception(error)
