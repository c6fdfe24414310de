"""The engine's life: loaded at start or on first use, unloaded when idle, and watched."""

import asyncio
import gc
import logging
import multiprocessing
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import aclosing, asynccontextmanager
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from prometheus_client import Gauge

from ..core.errors import FatalError, Reason, RequestError, explain, explain_start, failed_start
from ..core.generation import GenerationRequest
from ..core.logs import silence_libraries
from ..core.output import expect_requests
from ..core.settings import GenerationSettings
from ..providers.loading.engine_process import adopt_engine_processes
from ..providers.loading.environment import prepare_for_generating

if TYPE_CHECKING:
    from ..providers.engine.model import EngineModel

log = logging.getLogger(__name__)
T = TypeVar("T")
_LOADED = Gauge("tokenside_engine_loaded", "Whether the engine holds its device")


class Engine:
    model: "EngineModel"

    def __init__(self, settings: GenerationSettings) -> None:
        self._settings, self._step = settings, ""
        self.llm: Any = None
        """vLLM's `AsyncLLM`, while it is loaded."""
        self.api_servers: Any = None
        """Those on `llm`."""
        self.failed = self._has_started = False
        self._users, self._last_used = 0, 0.0
        self._changing = asyncio.Lock()
        _LOADED.set_function(lambda: self.llm is not None)

    async def start(self) -> None:
        try:
            self.model = await _in_thread(self._load_model)
            if not self._settings.idle_unload:
                await self._load()
        except Exception as error:
            log.debug("The start failed", exc_info=True)
            model = self._settings.config.model(self._settings.vllm_args) or "the model"
            raise failed_start(model, self._step, explain_start(error)) from None
        silence_libraries(self._settings.logs)
        self._has_started = True

    async def until_dead(self) -> None:
        idle = self._settings.idle_unload
        while not (self.failed or (self.llm and self.llm.errored)):
            await asyncio.sleep(0.1)
            if idle and self.llm and not self._users and monotonic() > self._last_used + idle:
                async with self._changing:
                    log.info("Unloading the idle engine")
                    await self._unload()
        self.failed = True

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Any]:
        self._users += 1
        try:
            if self.llm is None or self._changing.locked():
                await asyncio.shield(self._load_on_demand())  # A caller may give up meanwhile.
            if self.failed:
                message = "The engine has died, or could not be loaded. See the server's log."
                raise RequestError(message, None, Reason.ENGINE_FAILED)
            yield self.llm
        finally:
            self._users -= 1
            self._last_used = monotonic()

    async def stop(self) -> None:
        await self._unload()
        _end_children()  # An engine that was still loading.

    def _begin(self, step: str) -> None:
        self._step = step
        log.info("%s", step[0].upper() + step[1:])

    def _load_model(self) -> "EngineModel":
        self._begin("importing vLLM")
        gc.disable()
        adopt_engine_processes()
        on_fall_back = prepare_for_generating()
        if on_fall_back and self._settings.require_gpu:
            raise FatalError(
                "torch finds no GPU, and --require-gpu is set. Does the pod ask for "
                "nvidia.com/gpu, and are the driver's libraries on LD_LIBRARY_PATH?"
            )
        from ..providers.engine import answer, exchange  # noqa: F401  (not on the event loop, later)
        from ..providers.engine.model import EngineModel

        model = EngineModel(self._settings, on_fall_back, self._begin)
        gc.freeze()
        gc.enable()
        return model

    async def _load_on_demand(self) -> None:
        async with self._changing:
            if self.llm is None and not self.failed:
                try:
                    await self._load()
                except Exception as error:
                    # Not for good: on a shared GPU the memory may be free at the next call.
                    log.error("The engine could not be loaded: %s", explain(error))
                    message = "The engine could not be loaded. See the server's log."
                    raise RequestError(message, None, Reason.ENGINE_FAILED) from None

    async def _load(self) -> None:
        from ..providers.engine.answer import Answer

        self._begin("loading the weights")
        expect_requests(False)  # So that the engine's own account of its start is logged.
        try:
            llm = await _in_thread(self.model.start_engine)
        finally:
            expect_requests(self._has_started)
        try:
            self._begin("trying the engine")
            api_servers = await self.model.api_servers(llm)
            trial = Answer(
                self.model, GenerationRequest([0, 1], {"max_tokens": 2}), {"x-request-id": "trial"}
            )
            await trial.prepare()
            async with aclosing(trial.stream(llm)) as chunks:
                async for _ in chunks:
                    pass
            await self.model.ask_for_hashing(llm)
        except BaseException:
            llm.shutdown()
            raise
        self.llm, self.api_servers, self._last_used = llm, api_servers, monotonic()

    async def _unload(self) -> None:
        llm, self.llm, self.api_servers = self.llm, None, None
        if llm:
            await _in_thread(partial(llm.shutdown, llm.vllm_config.shutdown_timeout or None))
            await _in_thread(_end_children)  # vLLM kills a slow one, and leaves it a zombie.


def _end_children() -> None:
    for child in multiprocessing.active_children():
        child.kill()
        child.join()


async def _in_thread(work: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, does not hold up the exit: loading can take minutes."""
    future = Future[T]()

    def run() -> None:
        future.set_running_or_notify_cancel()
        try:
            future.set_result(work())
        except SystemExit as error:
            future.set_exception(RuntimeError(f"vLLM exited with {error}"))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
