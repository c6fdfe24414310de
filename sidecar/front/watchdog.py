"""Ends workers that hold others up, and fails the health check if no worker or model is left."""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic

from ...core.errors import FatalError, Reason, RequestError
from ...core.settings import QueueSettings
from ..ipc.frames import Allowance
from .pool import Pool, timed_out
from .served_models import ServedModels
from .worker_link import WorkerLink

log = logging.getLogger(__name__)

SetHealthy = Callable[[bool], None]

_TICK_SECONDS = 0.1
_SURELY_HEAVY_SECONDS = 0.5
_PATIENCE_SECONDS = 2  # About what a new worker costs.
_UNHEALTHY_AFTER_SECONDS, _GIVE_UP_AFTER_SECONDS = 5, 120


class Watchdog:
    def __init__(
        self, pool: Pool, settings: QueueSettings, models: ServedModels, set_healthy: SetHealthy
    ) -> None:
        self._models = models
        self._pool, self._settings, self._set_healthy = pool, settings, set_healthy
        self._is_down = False

    async def watch(self) -> None:
        had_a_worker_at = monotonic()
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._pool.check_starts()
            for worker in self._pool.workers:
                if worker.usable:
                    had_a_worker_at = monotonic()
                    self._look_at(worker)
            self._judge_health(monotonic() - had_a_worker_at)

    def _look_at(self, worker: WorkerLink) -> None:
        if (job := worker.current) is None:
            return
        pool, now = self._pool, monotonic()
        if job.seconds + now - worker.since > self._settings.render_timeout:
            job.fail(timed_out(self._settings))
            pool.end(worker, "timeout")
        elif (
            job.left_at
            and now - max(job.left_at, worker.since) > _PATIENCE_SECONDS
            and pool.backlog
        ):
            pool.end(worker, "abandoned")
        elif not job.work.allowance and now - worker.since > _SURELY_HEAVY_SECONDS:
            # It has met heavy work that the worker could not foresee.
            oldest = pool.backlog.oldest_light()
            if pool.may_be_heavy_on([worker]):
                job.work.allowance = Allowance.UNTIL_IT_WAITS
            elif oldest and now - max(oldest.arrived, worker.since) > _PATIENCE_SECONDS:
                job.heavy = True
                pool.end(worker, "heavy")

    def _judge_health(self, seconds_without_workers: float) -> None:
        if seconds_without_workers > _GIVE_UP_AFTER_SECONDS:
            raise FatalError("no worker is left, and none can be started")
        is_down = seconds_without_workers > _UNHEALTHY_AFTER_SECONDS
        if is_down != self._is_down:
            log.warning("No worker is left" if is_down else "A worker is ready again")
            self._is_down = is_down
        self._set_healthy(bool(self._models.loaded) and not is_down)
        if is_down:
            self._pool.fail_all(RequestError("No worker is left.", None, Reason.NOT_READY))
