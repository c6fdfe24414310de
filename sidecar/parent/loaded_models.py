"""Loads each model's file, and follows the changes to them."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

import msgspec

from ...core.errors import FatalError, explain_start
from ...core.heap import release_freed_memory
from ...core.logs import silence_libraries
from ...core.model_files import NO_FILE, ModelFile
from ...core.settings import RenderSettings
from ...providers.loading.environment import prepare_for_rendering
from ...providers.loading.optional import needed_for
from ..ipc.control import Failed, Loaded

if TYPE_CHECKING:
    from ...providers.render.catalog import Catalog
    from ...providers.render.model import Model

log = logging.getLogger(__name__)

_TRIAL_SECONDS = 600
_decode_trial = msgspec.msgpack.Decoder(tuple[dict[str, str], Failed | None]).decode


class Forks(Protocol):
    def in_child(self, job: Callable[[], bytes]) -> bytes:
        """Runs `job` in a throwaway fork. Gives its result, or no bytes if the fork dies."""

    def obey_waiting_orders(self) -> None:
        """A worker may need replacing while a model loads."""


class LoadedModels:
    catalog: "Catalog"

    def __init__(self, settings: RenderSettings, forks: Forks) -> None:
        self._settings, self._forks = settings, forks
        self._earlier_files: tuple[ModelFile, ...] = ()
        self._models: dict[ModelFile, Model] = {}
        self._file_count = 1
        self._file, self._step = NO_FILE, ""

    def start(self, files: tuple[ModelFile, ...]) -> Loaded:
        """Stops at the first failure."""
        self._file_count = len(files)
        try:
            self._import()
            for file in files:
                model = self._load(file)
                if clash := _clash(file, self._models | {file: model}):
                    return Loaded([], [clash])
                self._models[file] = model
            silence_libraries(self._settings.logs)
            self._prepare_to_fork()
            for file, model in self._models.items():
                if self._settings.fast_paths:
                    self._file = file
                    self._begin("checking the fast paths against vLLM")
                    paths_off, failed = self._in_trial(partial(self._check, model))
                    if failed:
                        return Loaded([], [failed])
                    model.set_paths_off(paths_off)
        except (Exception, SystemExit) as error:
            return Loaded([], [self._failure(error)])
        log.info("Warming up the workers")
        return self._publish([], has_changed=True)

    def change(self, files: tuple[ModelFile, ...] | None) -> Loaded:
        """A file that fails to load keeps its last good model. None undoes the last change."""
        files = self._earlier_files if files is None else files
        self._file_count, self._earlier_files = len(files), tuple(self._models)
        models = {file: self._models[file] for file in files if file in self._models}
        failures = []
        for file in [file for file in files if file not in models]:
            if failed := self._add(file, models):
                failures.append(failed)
                models.update(self._last_good(file))
        # A clash is the fault of the file to which the name is new.
        while clashes := [c for file in models if (c := _clash(file, models, self._had(file)))]:
            failures.append(clashes[-1])
            file = next(file for file in models if file.name == clashes[-1].file)
            del models[file]
            models.update(self._last_good(file))
        has_changed = models.keys() != self._models.keys()
        self._models = dict(sorted(models.items(), key=lambda item: item[0].name))
        outcome = self._publish(failures, has_changed)
        if has_changed:
            self._prepare_to_fork(free_old_models=True)
        return outcome

    def _last_good(self, file: ModelFile) -> "dict[ModelFile, Model]":
        return {old: model for old, model in self._models.items() if old.name == file.name}

    def _had(self, file: ModelFile) -> set[str]:
        return {name for model in self._last_good(file).values() for name in model.names()}

    def _add(self, file: ModelFile, models: "dict[ModelFile, Model]") -> Failed | None:
        """Loads it in a fork first: a failed load must leave nothing behind in this process."""
        self._file, self._step = file, "trying it"
        paths_off, failed = self._in_trial(lambda: self._check(self._load(file)))
        if failed is None:
            try:
                models[file] = self._load(file, is_again=True)
                models[file].set_paths_off(paths_off)
            except (Exception, SystemExit) as error:
                return self._failure(error)
        return failed

    def _import(self) -> None:
        self._begin("importing vLLM")
        prepare_for_rendering(self._settings.limits.max_image_pixels)
        from ...providers.render.memory.conversation_cache import ConversationCache
        from ..worker import main as worker  # noqa: F401  (loaded here so that workers share it)

        self._conversations = ConversationCache(self._settings.cache_bytes("conversations"))

    def _load(self, file: ModelFile, is_again: bool = False) -> "Model":
        from ...providers.render.model import Model

        def begin_again(step: str) -> None:
            self._step = step
            logging.disable(logging.NOTSET)
            self._forks.obey_waiting_orders()
            logging.disable(logging.WARNING)  # The trial has said it all.

        self._file, settings = file, self._settings
        own = replace(settings, config=file, cache_mb=settings.cache_mb / self._file_count)
        self._forget_files()
        try:
            begin = begin_again if is_again else self._begin
            return Model(own, begin, self._conversations.for_another_model())
        finally:
            logging.disable(logging.NOTSET)

    def _forget_files(self) -> None:
        if self._settings.models:
            with needed_for("--models"):
                from ...providers.upstream.start_up.process_state import forget_loaded_files

                forget_loaded_files()

    def _prepare_to_fork(self, free_old_models: bool = False) -> None:
        from ...providers.loading.stock import load_processor

        self._forget_files()
        for model in self._models.values():
            with suppress(Exception):  # If its files are gone, requests with images will say so.
                load_processor(model.stock.online_renderer.renderer)
        if free_old_models:
            gc.unfreeze()
            gc.collect()
        release_freed_memory()
        gc.freeze()  # A collection in a worker would write to, and so copy, every shared page.

    def _check(self, model: "Model") -> dict[str, str]:
        from ...providers.render.start_up import check_fast_paths, warm_up

        if not self._settings.fast_paths:
            asyncio.run(warm_up(model))
            return model.info.paths_off
        return asyncio.run(check_fast_paths(model))

    def _in_trial(self, job: Callable[[], dict[str, str]]) -> tuple[dict[str, str], Failed | None]:
        def attempt() -> bytes:
            signal.alarm(_TRIAL_SECONDS)
            try:
                return msgspec.msgpack.encode((job(), None))
            except (Exception, SystemExit) as error:
                return msgspec.msgpack.encode(({}, self._failure(error)))

        if outcome := self._forks.in_child(attempt):
            return _decode_trial(outcome)
        return {}, self._failure(FatalError("it died. Give it more memory, or use --no-fast-paths"))

    def _publish(self, failures: list[Failed], has_changed: bool) -> Loaded:
        from ...providers.render.catalog import Catalog

        self.catalog = Catalog(list(self._models.values()), self._settings.limits)
        return Loaded([model.info for model in self._models.values()], failures, has_changed)

    def _begin(self, step: str) -> None:
        self._step = step
        name = self._file.name if self._settings.models else ""
        log.info("%s", f"{name}: {step}" if name else step[0].upper() + step[1:])

    def _failure(self, error: BaseException) -> Failed:
        log.debug("A model could not be loaded", exc_info=error)
        return Failed(self._file.name, self._step, explain_start(error))


def _clash(
    file: ModelFile, models: "dict[ModelFile, Model]", own_names: Iterable[str] = ()
) -> Failed | None:
    """A failure if another file's model has one of this file's names, apart from `own_names`."""
    names = models[file].names().difference(own_names)
    for other, model in models.items():
        if other is not file and (shared := sorted(names & model.names())):
            why = f"{other.name} has the name {shared[0]} too. Set served-model-name in one of them"
            return Failed(file.name, "comparing its names with the others'", why)
    return None
