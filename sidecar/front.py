"""The front: admits requests and moves their bytes. It imports neither vLLM nor torch."""

import asyncio
import itertools
import logging

from ..core.errors import Reason, RequestError
from ..core.fast_paths import FAST_PATHS, with_dependents
from ..core.heap import settle_heap
from ..core.results import ModelInfo
from ..core.settings import QueueSettings, RenderSettings
from ..serving.calls import Call
from . import guess, metrics
from .backlog import Job
from .frames import Kind, Work
from .parent_link import ParentLink
from .pool import Pool
from .sampler import AuditSampler
from .watchdog import SetHealthy, Watchdog

log = logging.getLogger(__name__)

_HEAVY_BODY_BYTES = 8 << 20


class Front:
    info: ModelInfo

    def __init__(
        self, settings: RenderSettings, queue: QueueSettings, set_healthy: SetHealthy
    ) -> None:
        self._settings = settings
        self._parent = ParentLink(settings)
        self._pool = Pool(self._parent, settings.workers, queue)
        self._watchdog = Watchdog(self._pool, queue, set_healthy)
        self._ids = itertools.count()
        self._paths = frozenset[str]()
        self._audits = AuditSampler(self._pool, queue.audit_every, self._switch_off)

    async def start(self) -> None:
        self.info = await self._parent.loaded()
        self._apply_paths()
        for path in FAST_PATHS:
            reason = self.info.paths_off.get(path)
            log.info("Fast path %s is %s", path, f"off: {reason}" if reason else "on")
        await self._pool.start()
        settle_heap()

    async def watch(self) -> None:
        watchers = [
            asyncio.create_task(self._parent.watch()),
            asyncio.create_task(self._watchdog.watch()),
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
        work = Work(next(self._ids), kind, self._paths, call.id, call.given_id is not None)
        job = Job(work, body, call.holding, call.deadline)
        if self._settings.workers > 1:
            job.conversation, job.heavy = guess.conversation(body), len(body) > _HEAVY_BODY_BYTES
        work.keep_for_audit = bool(self._paths) and self._audits.chooses(kind)
        try:
            done, reply = await self._pool.run(job)
        finally:
            if work.keep_for_audit:
                self._audits.answered(job)
        report = done.report
        report.seconds["queue"] = job.started - job.arrived
        metrics.count(report)
        call.facts["tokens"] = report.tokens
        if done.failure:
            raise done.failure.error()
        return reply

    def _switch_off(self, path: str, reason: str) -> None:
        self.info.paths_off = with_dependents(self.info.paths_off | {path: reason})
        self._apply_paths()

    def _apply_paths(self) -> None:
        self._paths = frozenset(FAST_PATHS).difference(self.info.paths_off)
        for path in FAST_PATHS:
            metrics.FAST_PATH_ENABLED.labels(path).set(path in self._paths)

    def _close(self) -> None:
        self._pool.close(RequestError("The sidecar is stopping.", None, Reason.NOT_READY))
