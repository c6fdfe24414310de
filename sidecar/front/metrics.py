"""The sidecar's own Prometheus series. Workers report to the front, which keeps them all."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from prometheus_client import Counter, Gauge, Histogram

from ...core.fast_paths import FAST_PATHS
from ...core.results import ModelInfo, Report
from ...serving.calls import SECONDS_BUCKETS

QUEUE_DEPTH = Gauge("tokenside_queue_depth", "Requests that wait for a worker")
WORKERS = Gauge("tokenside_workers", "Warm workers")
RESTARTS = Counter("tokenside_worker_restarts", "Workers that were replaced", ["reason"])
SKIPPED = Counter("tokenside_skipped", "Requests that were cancelled or expired in the queue")
DEFERRED = Counter("tokenside_deferred", "Requests that proved heavy, and were queued again")
RELOADS = Counter("tokenside_reloads", "Changes to the files of --models", ["result"])
BAD_FILES = Gauge("tokenside_bad_model_files", "Files of --models that are not served as they are")
LORA_SOURCE_UP = Gauge("tokenside_lora_source_up", "Whether a --lora-from URL answers", ["url"])


class ModelMetrics:
    """The series about rendering. They have a `model` label if `by_model` is set."""

    def __init__(self, by_model: bool) -> None:
        self._by_model = by_model
        self._tokens = self._series(Counter, "tokens", "Tokens rendered")
        self._stage = self._series(
            partial(Histogram, buckets=SECONDS_BUCKETS), "stage_seconds", "Time by stage", "stage"
        )
        self._used = self._series(Counter, "fast_path", "Requests that took a fast path", "path")
        self._fallback = self._series(
            Counter, "fast_path_fallbacks", "Times one stepped aside", "path", "reason"
        )
        self._lookups = self._series(Counter, "cache_lookups", "Cache lookups", "cache", "result")
        self.audits = self._series(Counter, "audits", "Answers held against stock vLLM", "result")
        self._enabled = Gauge(
            "tokenside_fast_path_enabled",
            "Whether a fast path is on",
            ["model", "path"] if by_model else ["path"],
        )

    def show_paths(self, models: list[ModelInfo]) -> None:
        self._enabled.clear()
        for model in models:
            for path in FAST_PATHS:
                labels = (model.served_names[0], path) if self._by_model else (path,)
                self._enabled.labels(*labels).set(path not in model.paths_off)

    def _series(self, kind: Any, name: str, about: str, *labels: str) -> Callable[..., Any]:
        """Gives a function of the model and the labels. Looking one up costs more than counting."""
        if self._by_model:
            return cache(kind(f"tokenside_{name}", about, ["model", *labels]).labels)
        metric = kind(f"tokenside_{name}", about, labels)
        return cache(lambda _model, *values: metric.labels(*values) if values else metric)

    def count(self, report: Report) -> None:
        model = report.model
        self._tokens(model).inc(report.tokens)
        for stage, seconds in report.seconds.items():
            self._stage(model, stage).observe(seconds)
        for path in report.fast_paths:
            self._used(model, path).inc()
        for path, reason in report.fallbacks:
            self._fallback(model, path, reason).inc()
        for name, hits, misses in report.caches:
            self._lookups(model, name, "hit").inc(hits)
            self._lookups(model, name, "miss").inc(misses)
        for other in report.others:
            self.count(other)
