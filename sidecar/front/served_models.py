"""What the front knows of the models: their descriptions, fast paths and adapters."""

import logging
from dataclasses import replace

from ...core.errors import Reason, RequestError
from ...core.fast_paths import FAST_PATHS, with_dependents
from ...core.requests import Adapter
from ...core.results import ModelInfo
from .metrics import ModelMetrics

log = logging.getLogger(__name__)


class ServedModels:
    """Each model goes by its first served name."""

    def __init__(self, metrics: ModelMetrics) -> None:
        self._metrics = metrics
        self.loaded: list[ModelInfo] = []
        self.adapters: dict[str, list[Adapter]] = {}
        """The adapters that the engines list."""
        self.switched_off: dict[str, dict[str, str]] = {}
        """The fast paths that failed an audit, with the reasons. It is replaced, never changed."""

    def described(self) -> list[ModelInfo]:
        return list(map(self._as_it_is_now, self.loaded))

    def check_there_is_one(self) -> None:
        """A 404 would tell a caller not to try another replica."""
        if not self.loaded:
            message = "The sidecar has no model: the folder of --models has no file that loads."
            raise RequestError(message, None, Reason.NOT_READY)

    def replace(self, models: list[ModelInfo]) -> None:
        for model in models:
            if model not in self.loaded:
                _log_paths(model, is_alone=len(models) == 1)
        self.loaded = models
        self._metrics.show_paths(self.described())

    def switch_off(self, model: str, path: str, reason: str) -> None:
        off = with_dependents(self.switched_off.get(model, {}) | {path: reason})
        self.switched_off = self.switched_off | {model: off}
        self._metrics.show_paths(self.described())

    def _as_it_is_now(self, model: ModelInfo) -> ModelInfo:
        name = model.served_names[0]
        return replace(
            model,
            loras=model.loras | {one.name: one.path for one in self.adapters.get(name, ())},
            paths_off=self.switched_off.get(name, {}) | model.paths_off,
        )


def _log_paths(model: ModelInfo, is_alone: bool) -> None:
    whose = "" if is_alone else f" of {model.served_names[0]}"
    for path in FAST_PATHS:
        reason = model.paths_off.get(path)
        log.info("Fast path %s%s is %s", path, whose, f"off: {reason}" if reason else "on")
    if {"tokenizer", "template"} <= model.paths_off.keys():
        name = model.served_names[0]
        log.warning(
            "With those paths off, a long prompt on %s costs what it costs stock vLLM", name
        )
