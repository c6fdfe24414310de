"""A server's life: listen at once, be healthy when the service is, drain on a signal."""

import asyncio
import logging
import signal
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path
from time import monotonic
from typing import Protocol

from ..core.address import Address
from ..core.heap import keep_freed_memory
from ..core.output import expect_requests
from ..core.settings import ServerSettings
from .calls import Calls
from .grpc_server import GrpcServer
from .http_server import HttpServer
from .listeners import listen, listen_grpc
from .memory import measure_memory
from .tls import Tls, has_tls

log = logging.getLogger(__name__)


class Service(Protocol):
    async def start(self) -> None:
        """Returns when the service is warm."""

    async def watch(self) -> None:
        """Runs while the service is well, and raises `FatalError` when it is beyond repair."""

    async def stop(self) -> None:
        """Ends all that the service started, whether or not `start` finished."""


class Server:
    def __init__(self, name: str, settings: ServerSettings, by_model: bool = False) -> None:
        """`by_model` gives the metrics and the log of calls a `model`."""
        keep_freed_memory()  # Before gRPC starts its threads.
        self._settings = settings
        self._calls = Calls(name, settings, by_model)
        self.grpc = GrpcServer(settings, self._calls)
        self.http = HttpServer(settings, self._calls)
        self.onward_headers = self._calls.onward_headers
        self.has_traces = self._calls.traces is not None
        self.curl_target = ""
        self._signals = asyncio.Queue[int]()

    async def run(self, service: Service) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._signals.put_nowait, number)
        async with AsyncExitStack() as stack:
            if self._calls.traces:
                stack.callback(self._calls.traces.close)
            stack.push_async_callback(service.stop)
            stack.callback(asyncio.create_task(self._calls.stalls.watch()).cancel)
            await self._listen(stack)
            serving = asyncio.create_task(self._serve(service))
            stopping = asyncio.create_task(self._signals.get())
            await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
            stopping.cancel()
            if not self._calls.ready:
                serving.cancel()
            self.http.closing = True
            self.set_healthy(False)
            if serving.done():
                serving.result()
            elif self._calls.ready:
                await self._linger(stopping.result())
        serving.cancel()

    def set_healthy(self, healthy: bool) -> None:
        self.http.healthy = healthy and not self.http.closing
        self.grpc.set_healthy(self.http.healthy)

    def set_start_delay(self, why: str) -> None:
        self._calls.start_delay = why

    async def give_up(self) -> None:
        """Fails health and liveness for good, and waits to be stopped."""
        self.http.alive = False
        self.set_healthy(False)
        await asyncio.Event().wait()

    async def _serve(self, service: Service) -> None:
        start = monotonic()
        await service.start()
        await asyncio.to_thread(measure_memory)
        expect_requests()
        self._calls.ready = True
        self.set_healthy(True)
        log.info("Ready after %.1f s", monotonic() - start)
        await service.watch()

    async def _linger(self, signal_number: int) -> None:
        """Keeps serving while load balancers notice. A second signal cuts that short."""
        delay = self._settings.drain_delay if signal_number == signal.SIGTERM else 0
        log.info("Stopping in %g s", delay)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._signals.get(), delay)

    async def _listen(self, stack: AsyncExitStack) -> None:
        settings = self._settings
        tls = Tls(settings) if has_tls(settings) else None
        http_tls, grpc_tls = (tls.for_http, tls.for_grpc) if tls else (None, None)
        if tls and settings.enable_ssl_refresh:
            stack.callback(asyncio.create_task(tls.follow_files()).cancel)
        mode = settings.socket_mode
        files = stack.enter_context(ExitStack())
        stack.push_async_callback(self._drain)

        def opened(kind: str, address: Address) -> None:
            log.info("Listening for %s on %s", kind, address)
            if address.path:
                files.callback(Path(address.path).unlink, missing_ok=True)

        for address in settings.grpc:
            flag = settings.grpc_flag
            opened("gRPC", listen_grpc(self.grpc.server, address, flag, grpc_tls, mode))
        await self.grpc.start()
        if settings.http:
            listener, address = listen(settings.http, "--http", mode)
            opened("HTTP", address)
            url = f"http{'s' if http_tls else ''}://{'localhost' if address.path else address}"
            self.curl_target = f"--unix-socket {address.path} {url}" if address.path else url
            await self.http.start(listener, http_tls, admin=False)
        if settings.admin:
            listener, address = listen(settings.admin, "--admin", mode)
            opened("probes", address)
            await self.http.start(listener, None, admin=True)

    async def _drain(self) -> None:
        await asyncio.gather(self.grpc.stop(self._settings.drain_timeout), self.http.stop())
