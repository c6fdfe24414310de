"""A worker process: renders the jobs that the front sends, one at a time unless one is waiting."""

import asyncio
import gc
import logging
import os
import signal
import socket
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import uvloop

from ..core.errors import Reason, RequestError
from ..core.heap import keep_freed_memory, release_freed_memory
from ..core.results import FAST_PATHS
from ..providers.fast.check import warm_up
from ..providers.model import Model
from ..providers.run import Run
from .frames import Channel, Done, Failure, ToWorker, Waiting, Warm, Work
from .handlers import Handlers

log = logging.getLogger(__name__)
_WARM_UP_SECONDS = 300


def work(model: Model, front: socket.socket) -> None:
    os.nice(5)  # With every core busy, the front must still answer its health checks.
    keep_freed_memory()
    uvloop.run(_Worker(model).run(front))


class _Worker:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._handlers = Handlers(model)
        self._tasks: dict[int, tuple[asyncio.Task[None], _Waits]] = {}
        self._closed = asyncio.Event()
        self._channel = Channel[ToWorker](ToWorker, self._received, self._closed.set)

    async def run(self, front: socket.socket) -> None:
        signal.alarm(_WARM_UP_SECONDS)  # Ends a worker that hangs here, so it is replaced.
        await warm_up(self._model, set(FAST_PATHS) - set(self._model.info.paths_off))
        signal.alarm(0)
        gc.collect()
        gc.freeze()
        release_freed_memory()
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self._channel, front)
        self._channel.send(Warm(os.getpid()))
        await self._closed.wait()

    def _received(self, head: ToWorker, body: bytes) -> None:
        if isinstance(head, Work):
            waits = _Waits(self._channel, head.id)
            self._tasks[head.id] = asyncio.create_task(self._do(head, body, waits)), waits
        elif head.id in self._tasks:
            task, waits = self._tasks[head.id]
            if waits.count:  # Otherwise one of vLLM's threads would go on with it, unwatched.
                task.cancel()

    async def _do(self, job: Work, body: bytes, waits: "_Waits") -> None:
        start = perf_counter()
        run = Run(self._model.settings.limits, job.paths, waiting=waits)
        done, reply = Done(job.id, run.report), b""
        try:
            if job.audit:
                done.at_fault = await self._handlers.audit(job, body, run)
            else:
                reply = await self._handlers.answer(job, body, run)
        except RequestError as error:
            done.failure = Failure.of(error)
        except asyncio.CancelledError:
            pass  # The front has dropped the job, and waits only for its `Done`.
        except BaseException as error:  # A panic in Rust is no `Exception`.
            # Without the exception's own message, which may quote the prompt.
            where = "".join(traceback.format_tb(error.__traceback__))
            log.error("A job failed with %s at\n%s", type(error).__name__, where)
            done.failure = Failure.of(RequestError("A worker failed.", None, Reason.INTERNAL))
        del self._tasks[job.id]
        run.report.seconds["worker"] = perf_counter() - start
        self._channel.send(done, reply)


class _Waits:
    """Tells the front when a job is waiting for downloads, of which it may have several."""

    __slots__ = ("_channel", "_id", "count")

    def __init__(self, channel: Channel[ToWorker], job_id: int) -> None:
        self._channel, self._id, self.count = channel, job_id, 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        self.count += 1
        if self.count == 1:
            self._channel.send(Waiting(self._id, True))
        try:
            yield
        finally:
            self.count -= 1
            if self.count == 0:
                self._channel.send(Waiting(self._id, False))
