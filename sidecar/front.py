"""The front: admits requests and moves their bytes. It imports neither vLLM nor torch."""

import asyncio
import itertools
import logging
from contextlib import suppress

from ..core.errors import Reason, RequestError
from ..core.results import FAST_PATHS, ModelInfo
from ..core.settings import QueueSettings, RenderSettings
from ..serving.calls import Call
from . import guess, metrics
from .backlog import Job
from .frames import Kind, Work
from .parent_link import ParentLink
from .pool import Pool

log = logging.getLogger(__name__)
_NOT_RENDERS = (Kind.GRPC_TOKENIZE, Kind.GRPC_DETOKENIZE)


class Front:
    info: ModelInfo

    def __init__(self, settings: RenderSettings, queue: QueueSettings) -> None:
        self._settings, self._audit_every = settings, queue.audit_every
        self._parent = ParentLink(settings)
        self._pool = Pool(self._parent, settings.workers, queue)
        self._ids = itertools.count()
        self._paths = frozenset[str]()
        self._since_audit = 0
        self._auditing: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self.info = await self._parent.loaded()
        self._apply_paths()
        for path in FAST_PATHS:
            reason = self.info.paths_off.get(path)
            log.info("Fast path %s is %s", path, f"off: {reason}" if reason else "on")
        await self._pool.start()

    async def watch(self) -> None:
        watchers = [
            asyncio.create_task(self._parent.watch()),
            asyncio.create_task(self._pool.watch()),
        ]
        try:
            await next(asyncio.as_completed(watchers))
        finally:
            for watcher in watchers:
                watcher.cancel()
            self._close()

    async def stop(self) -> None:
        self._close()
        await self._parent.stop()

    async def answer(self, kind: Kind, call: Call, body: bytes) -> bytes:
        work = Work(next(self._ids), kind, self._paths, call.given_id)
        job = Job(work, body, 0, False, call.deadline)
        if self._settings.workers > 1:
            job.conversation = guess.conversation(body)
            job.heavy = len(self.info.modalities) > 1 and guess.is_heavy(
                kind,
                body,
                layout_on="image_layout" in self._paths,
                http_tensors=self._settings.default_mm_payload == "tensors",
            )
        done, reply = await self._pool.run(job)
        report = done.report
        report.seconds["queue"] = job.started - job.arrived
        metrics.count(report)
        call.facts["tokens"] = report.tokens
        if done.failure:
            raise done.failure.error()
        if self._audit_every and self._paths and kind not in _NOT_RENDERS:
            self._sample(job, call.id)
        return reply

    def _sample(self, job: Job, request_id: str) -> None:
        """Audits run after the answer, one at a time, and only when no request is waiting."""
        self._since_audit += 1
        idle = not self._pool.backlog and (self._auditing is None or self._auditing.done())
        if self._since_audit >= self._audit_every and idle:
            self._since_audit = 0
            self._auditing = asyncio.create_task(self._audit(job, request_id))

    async def _audit(self, answered: Job, request_id: str) -> None:
        work = Work(next(self._ids), answered.work.kind, self._paths, audit=True)
        with suppress(RequestError):
            done, _ = await self._pool.run(
                Job(work, answered.body, answered.conversation, True, None)
            )
            metrics.AUDITS.labels("different" if done.at_fault else "same").inc()
            for path in done.at_fault:
                log.error(
                    "Fast path %s gave a wrong answer, and is now OFF. Please report this",
                    path,
                    extra={"fields": {"request_id": request_id}},
                )
                self.info.paths_off[path] = f"it differed from the stock path on {request_id}"
            self._apply_paths()

    def _apply_paths(self) -> None:
        self._paths = frozenset(FAST_PATHS).difference(self.info.paths_off)
        for path in FAST_PATHS:
            metrics.FAST_PATH_ENABLED.labels(path).set(path in self._paths)

    def _close(self) -> None:
        self._pool.close(RequestError("The sidecar is stopping.", None, Reason.NOT_READY))
