"""Chooses the requests to audit, and acts on each audit's verdict."""

import asyncio
import itertools
import logging
from contextlib import suppress

from ...core.errors import RequestError
from ...core.fast_paths import FAST_PATHS
from ...core.routes import ROUTES
from ..ipc.frames import Work
from .backlog import Job
from .metrics import ModelMetrics
from .pool import Pool
from .served_models import ServedModels

log = logging.getLogger(__name__)

_WITH_NO_FAST_PATH = "ids_to_text", "ask_vllm"


class AuditSampler:
    """Audits run one at a time, on the worker that answered, and only if no request is waiting."""

    def __init__(self, pool: Pool, every: int, models: ServedModels, metrics: ModelMetrics) -> None:
        self._pool, self._every, self._models, self._metrics = pool, every, models, metrics
        self._ids = itertools.count(-1, -1)  # Apart from the requests' own.
        self._since_audit = 0
        self._busy = False
        self._audit: asyncio.Task[None] | None = None

    def chooses(self, route: str) -> bool:
        """Whether to audit the request that is about to be sent. If so, call `answered` later."""
        if not self._every or ROUTES[route].action in _WITH_NO_FAST_PATH:
            return False
        self._since_audit += 1
        if self._busy or self._since_audit < self._every:
            return False
        if all(len(model.paths_off) == len(FAST_PATHS) for model in self._models.described()):
            self._since_audit = 0
            return False
        self._busy = True
        return True

    def answered(self, job: Job) -> None:
        """Call however the job ended. If its worker is busy, the next request is chosen instead."""
        work = Work(next(self._ids), "", job.work.call_id, audit_of=job.work.id)
        audit = Job(work, b"", None, None, only_for=job.answered_by)
        if self._pool.start_now(audit):
            self._since_audit = 0
            self._audit = asyncio.create_task(self._conclude(audit))
        else:
            self._busy = False

    async def _conclude(self, audit: Job) -> None:
        result, model, request_id = "unknown", "", audit.work.call_id
        with suppress(RequestError):  # The audit took too long, or its worker died.
            done, _ = await audit.result
            result, model = done.audit_result or result, done.report.model
            for path in done.paths_at_fault:
                log.error(
                    "Fast path %s gave a wrong answer, and is now OFF. Please report this",
                    path,
                    extra={"fields": {"request_id": request_id, "model": model}},
                )
                self._models.switch_off(
                    model, path, f"it differed from the stock path on {request_id}"
                )
        self._busy = False
        self._metrics.audits(model, result).inc()
