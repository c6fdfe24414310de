"""Shows, in the log and in a metric, that an engine would not render as the sidecar does."""

import logging
from typing import Literal

from prometheus_client import Gauge

from ..core.engine_match import same_version
from ..core.errors import shorten

log = logging.getLogger(__name__)

Aspect = Literal["version", "fingerprint", "context", "tokens"]
_DIFFERS = Gauge(
    "tokenside_engine_differs", "Whether an engine differs from the sidecar", ["url", "what"]
)


class EngineDrift:
    """For one address, which may stand for several engines."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._reported: dict[str, set[str]] = {}

    def report(self, what: Aspect, findings: set[str]) -> None:
        """`findings` says how the engines differ now. Each is logged once, when it appears."""
        earlier, self._reported[what] = self._reported.get(what, set()), findings
        for finding in sorted(findings - earlier):
            log.warning(
                "The engine at %s may render other tokens: %s", self._url, shorten(finding, 500)
            )
        if earlier and not findings:
            log.info("The engine at %s has the sidecar's %s again", self._url, what)
        _DIFFERS.labels(self._url, what).set(bool(findings))

    def report_versions(self, ours: str, theirs: list[str]) -> None:
        others = [one for one in theirs if not same_version(ours, one)]
        self.report("version", {f"it runs vLLM {one}, and the sidecar {ours}" for one in others})
