"""Joins the parts of the front, and passes each call's bytes to the pool of workers."""

import asyncio
import itertools
import logging

from ...core.errors import Reason, RequestError, failed_start
from ...core.heap import freeze_heap
from ...core.model_files import ModelFile
from ...core.results import ModelInfo
from ...core.settings import QueueSettings, RenderSettings
from ...serving.calls import Call
from ..ipc.frames import Follow, Work
from . import metrics
from .audit_sampler import AuditSampler
from .backlog import Job
from .engines import Engines
from .model_folder import ReadModels, follow_folder
from .parent_link import ParentLink
from .pool import Pool
from .served_models import ServedModels
from .watchdog import SetHealthy, Watchdog

log = logging.getLogger(__name__)

_HEAVY_BODY_BYTES = 8 << 20


class Front:
    def __init__(
        self,
        settings: RenderSettings,
        files: tuple[ModelFile, ...],
        read_models: ReadModels,
        queue: QueueSettings,
        set_healthy: SetHealthy,
    ) -> None:
        self._settings, self._files, self._read_models = settings, files, read_models
        self._metrics = metrics.ModelMetrics(by_model=bool(settings.models))
        self.models = ServedModels(self._metrics)
        self._coming: list[ModelInfo] = []
        """The models of the workers that are warming up after a change."""
        self._engines = Engines(queue.lora_from, queue.lora_api_key, self._follow_adapters)
        self._parent = ParentLink(settings, files)
        self._pool = Pool(self._parent, settings.workers, queue)
        self._watchdog = Watchdog(self._pool, queue, self.models, set_healthy)
        self._ids = itertools.count()
        self._audits = AuditSampler(self._pool, queue.audit_every, self.models, self._metrics)

    async def start(self) -> None:
        outcome = await self._parent.outcome()
        for failed in outcome.failures:
            settings = self._settings
            name = failed.file if settings.models else self._files[0].model(settings.vllm_args)
            raise failed_start(name or settings.models or "the model", failed.step, failed.why)
        self.models.replace(outcome.models)
        await asyncio.gather(self._pool.start(), self._engines.refresh())
        freeze_heap()

    async def watch(self) -> None:
        engines = self._engines.watch(lambda: self.models.loaded)
        jobs = [self._parent.watch(), self._watchdog.watch(), engines]
        if self._settings.models:
            jobs.append(follow_folder(self._read_models, self._files, self._change))
        watchers = list(map(asyncio.create_task, jobs))
        try:
            await next(asyncio.as_completed(watchers))
        finally:
            for watcher in watchers:
                watcher.cancel()
            self._close()

    async def stop(self) -> None:
        self._close()
        await self._parent.stop()

    async def answer(self, route: str, call: Call, body: bytes) -> bytes:
        self.models.check_there_is_one()
        work = Work(next(self._ids), route, call.id, call.given_id is not None)
        work.switched_off = self.models.switched_off
        job = Job(work, body, call.holding, call.deadline)
        job.heavy = self._settings.workers > 1 and len(body) > _HEAVY_BODY_BYTES
        work.keep_for_audit = self._audits.chooses(route)
        try:
            done, reply = await self._pool.run(job)
        finally:
            if work.keep_for_audit:
                self._audits.answered(job)
        report = done.report
        report.seconds["queue"] = job.started - job.arrived
        self._metrics.count(report)
        call.model = report.model
        call.facts["tokens"] = sum(one.tokens for one in (report, *report.others))
        if done.failure:
            raise done.failure.error()
        return reply

    async def _change(self, files: tuple[ModelFile, ...]) -> bool:
        outcome = await self._parent.change(files)
        for failed in outcome.failures:
            log.error("%s was not loaded, while %s: %s", failed.file, failed.step, failed.why)
        bad_files = len(outcome.failures)
        if outcome.has_changed and not await self._switch_to(outcome.models):
            log.error("The models stay as they are: their new workers keep dying. Is memory short?")
            await self._parent.change(None)
            bad_files += 1
        metrics.BAD_FILES.set(bad_files)
        metrics.RELOADS.labels("failed" if bad_files else "ok").inc()
        return not bad_files

    async def _switch_to(self, models: list[ModelInfo]) -> bool:
        self._coming = models
        self._follow_adapters()
        if has_switched := await self._pool.renew():
            self.models.replace(models)
            log.info("Now serving: %s", ", ".join(one.served_names[0] for one in models))
        self._coming = []
        self._follow_adapters()
        return has_switched

    def _follow_adapters(self) -> None:
        self.models.adapters = self._engines.by_model(self.models.loaded)
        self._pool.tell_all(Follow(0, self._engines.by_model(self._coming) | self.models.adapters))
        for url in self._engines.strangers(self.models.loaded + self._coming):
            log.warning("%s lists no model that is served here. Is a served name missing?", url)

    def _close(self) -> None:
        self._pool.close(RequestError("The sidecar is stopping.", None, Reason.NOT_READY))
