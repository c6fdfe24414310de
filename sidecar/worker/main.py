"""A worker process: renders the jobs that the front sends, one at a time unless one is waiting."""

import asyncio
import os
import signal
import socket
import traceback
from time import perf_counter, time

import uvloop

from ...core.errors import RequestError
from ...core.fast_paths import ALL_PATHS
from ...core.faults import internal_error, log_fault
from ...core.heap import freeze_heap, keep_freed_memory
from ...core.limits import check_reply_size
from ...core.supervision import TooHeavy
from ...providers.media.connector import RequestMedia
from ...providers.render.catalog import Catalog
from ...providers.render.run import Run
from ...providers.render.start_up import warm_up
from ..ipc.channel import Channel
from ..ipc.frames import Body, Done, Failure, Follow, Heavy, ToWorker, Warm, Work
from .audit import Answered, Auditor
from .handlers import Handlers
from .supervisor import JobSupervisor

_WARM_UP_SECONDS = 300


def work(catalog: Catalog, front: socket.socket, shared_fd: int) -> None:
    os.nice(5)  # With every core busy, the front must still answer its health checks.
    keep_freed_memory()
    uvloop.run(_Worker(catalog, shared_fd).run(front))


class _Worker:
    def __init__(self, catalog: Catalog, shared_fd: int) -> None:
        self._catalog = catalog
        self._handlers = Handlers(catalog)
        self._auditor = Auditor(catalog, self._handlers)
        self._kept: Answered | None = None
        self._logged_faults: set[tuple[str, str, int]] = set()
        self._tasks: dict[int, tuple[asyncio.Task[None], JobSupervisor]] = {}
        self._closed = asyncio.Event()
        self._channel = Channel[ToWorker](ToWorker, shared_fd, self._received, self._closed.set)

    async def run(self, front: socket.socket) -> None:
        for model in self._catalog.models:
            signal.alarm(_WARM_UP_SECONDS)  # Ends a worker that hangs here, so it is replaced.
            await warm_up(model)
        signal.alarm(0)
        freeze_heap()
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self._channel, front)
        self._channel.send(Warm(os.getpid()))
        await self._closed.wait()

    def _received(self, head: ToWorker, body: Body) -> None:
        if isinstance(head, Work):
            supervisor = JobSupervisor(self._channel, head)
            self._tasks[head.id] = asyncio.create_task(self._do(head, body, supervisor)), supervisor
        elif isinstance(head, Follow):
            self._catalog.follow(head.adapters)
        elif head.id in self._tasks:
            task, supervisor = self._tasks[head.id]
            supervisor.is_cancelled = True
            # Only a download is cut short: one of vLLM's threads would go on with other work.
            if supervisor.waits:
                task.cancel()

    async def _do(self, job: Work, body: Body, supervisor: JobSupervisor) -> None:
        start, media = perf_counter(), RequestMedia(self._catalog.limits, supervisor)
        if job.downloads:
            media.downloads.add_files(job.downloads)
        run = Run(ALL_PATHS, media)
        done, reply = Done(job.id, run.report), b""
        try:
            if job.audit_of is not None:
                await self._audit(done, job, supervisor)
            else:
                reply = await self._answer(job, body, run)
        except TooHeavy:
            self._channel.send(Heavy(job.id, media.downloads.files))
            return
        except RequestError as error:
            done.failure = Failure.of(error)
        except asyncio.CancelledError:
            pass  # The front has dropped the job, and waits only for its `Done`.
        except BaseException as error:  # A panic in Rust is no `Exception`.
            done.failure = Failure.of(internal_error(error, job.call_id))
        finally:
            del self._tasks[job.id]
        seconds = run.report.seconds["worker"] = perf_counter() - start
        done.was_heavy = supervisor.is_heavy
        if job.keep_for_audit:
            outcome = done.failure.reason if done.failure else reply
            self._kept = Answered(job, bytes(body), media, outcome, time() - seconds)
        self._channel.send(done, reply)

    async def _answer(self, job: Work, body: Body, run: Run) -> bytes:
        reply = await self._handlers.answer(job, body, run)
        if job.route != "RenderBatch":  # A batch refuses only the items that do not fit.
            check_reply_size(len(reply), self._catalog.limits)
        for path, error in run.faults:
            run.stepped_aside(path, "error")
            # Each place is logged once, or a fault that every request meets would flood the log.
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            if (place := (path, frame.f_code.co_filename, line)) not in self._logged_faults:
                self._logged_faults.add(place)
                message = f"Fast path {path} failed, and stock vLLM answered. Please report this"
                log_fault(message, error, job.call_id)
        return reply

    async def _audit(self, done: Done, job: Work, supervisor: JobSupervisor) -> None:
        kept, self._kept = self._kept, None
        if kept and kept.job.id == job.audit_of:
            kept.media.supervisor = supervisor
            done.report.model, verdict = await self._auditor.audit(kept)
            done.audit_result, done.paths_at_fault = verdict.result, verdict.paths_at_fault
