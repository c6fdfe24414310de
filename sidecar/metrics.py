"""The sidecar's own Prometheus series. Workers report to the front, which keeps them all."""

from functools import cache

from prometheus_client import Counter, Gauge, Histogram

from ..core.results import Report
from ..serving.calls import SECONDS_BUCKETS
from ..serving.counting import count_soon

QUEUE_DEPTH = Gauge("tokenside_queue_depth", "Requests that wait for a worker")
WORKERS = Gauge("tokenside_workers", "Warm workers")
RESTARTS = Counter("tokenside_worker_restarts", "Workers that were replaced", ["reason"])
SKIPPED = Counter("tokenside_skipped", "Requests that were cancelled or expired in the queue")
DEFERRED = Counter("tokenside_deferred", "Requests that proved heavy, and were queued again")
AUDITS = Counter("tokenside_audits", "Answers held against the stock path", ["result"])
FAST_PATH_ENABLED = Gauge("tokenside_fast_path_enabled", "Whether a fast path is on", ["path"])

_TOKENS = Counter("tokenside_tokens", "Tokens rendered")
# Looking up a label costs more than counting it.
_stage = cache(
    Histogram("tokenside_stage_seconds", "Time by stage", ["stage"], buckets=SECONDS_BUCKETS).labels
)
_used = cache(Counter("tokenside_fast_path", "Requests that took a fast path", ["path"]).labels)
_fallback = cache(
    Counter("tokenside_fast_path_fallbacks", "Times one stepped aside", ["path", "reason"]).labels
)
_lookups = cache(Counter("tokenside_cache_lookups", "Cache lookups", ["cache", "result"]).labels)


def count(report: Report) -> None:
    count_soon(_count, report)


def _count(report: Report) -> None:
    _TOKENS.inc(report.tokens)
    for stage, seconds in report.seconds.items():
        _stage(stage).observe(seconds)
    for path in report.fast_paths:
        _used(path).inc()
    for path, reason in report.fallbacks:
        _fallback(path, reason).inc()
    for name, hits, misses in report.caches:
        _lookups(name, "hit").inc(hits)
        _lookups(name, "miss").inc(misses)
