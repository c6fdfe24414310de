"""The HTTP listeners: the service's own routes, and health and metrics."""

import asyncio
import re
import socket
import ssl
from collections.abc import Awaitable, Callable
from time import monotonic
from weakref import WeakKeyDictionary

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, REGISTRY, generate_latest

from ..core.errors import Reason, RequestError
from ..core.settings import ServerSettings
from .calls import Call, Calls, drop_frames
from .errors import ErrorShape, error_json, error_response
from .http_bodies import HttpBodies
from .memory import MemoryGauge
from .stalls import Patience

Route = Callable[[Call, web.Request], Awaitable[web.StreamResponse]]

_MOST_HEADER_BYTES = 16 << 10  # A token or a cookie can pass aiohttp's 8 KiB.
_READ_BUFFER_BYTES = 256 << 10
# For a connection with no whole request head. By default it is longer than the idle time of most
# clients' pools, or a request could cross the closing.
_IDLE_TIMEOUTS = 4


class HttpServer:
    def __init__(self, settings: ServerSettings, calls: Calls) -> None:
        self.healthy = False
        self.alive = True
        self.closing = False
        """Whether to ask clients to reconnect, and so to find another replica."""
        self.with_other_metrics: Callable[[bytes], Awaitable[bytes]] | None = None
        self.prepare_app: Callable[[web.Application], None] = lambda _app: None
        """Is called for the listener that has the service's routes."""
        self._settings, self._calls = settings, calls
        self._bodies = HttpBodies(settings, calls)
        self.read_json, self.read_body = self._bodies.read_json, self._bodies.read_body
        self._memory = MemoryGauge()
        self._open = 0
        self._routes: list[web.RouteDef] = []
        self._runners: list[web.AppRunner] = []
        self._first_seen = WeakKeyDictionary[asyncio.Task[None], float]()

    def add_route(
        self, method: str, path: str, handle: Route, errors: ErrorShape = error_json
    ) -> None:
        name = _name_of(path)

        async def serve(request: web.Request) -> web.StreamResponse:
            call = self._calls.begin(name, request.headers)
            self._open += 1
            try:
                return await self._answer(call, request, handle, errors)
            finally:
                self._open -= 1
                call.holding.resize(0)

        self._routes.append(web.route(method, path, serve))

    async def unless_stalled(self, writing: Awaitable[None]) -> None:
        await self._calls.unless_stalled(writing, Patience.TIMEOUT)

    async def start(self, listener: socket.socket, tls: ssl.SSLContext | None, admin: bool) -> None:
        routes = [
            web.get("/health", self._health),
            web.get("/ping", self._health),  # SageMaker's name for it, which vLLM has too.
            web.post("/ping", self._health),
            web.get("/live", self._live),
            web.get("/metrics", self._metrics),
            *(() if admin else self._routes),
        ]
        known = ", ".join(dict.fromkeys(f"{one.method} {_name_of(one.path)}" for one in routes))

        async def unknown(request: web.Request) -> web.Response:
            status = 405 if any(route.path == request.path for route in routes) else 404
            message = f"There is no such route here. The routes are: {known}."
            return error_response(
                RequestError(message, None, Reason.ROUTE_NOT_FOUND, status=status)
            )

        app = web.Application()
        app.add_routes([*routes, web.route("*", "/{path:.*}", unknown)])
        if not admin:
            self.prepare_app(app)
        runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=2,
            auto_decompress=False,
            max_field_size=_MOST_HEADER_BYTES,
            read_bufsize=_READ_BUFFER_BYTES,
            keepalive_timeout=_IDLE_TIMEOUTS * self._settings.client_timeout,
        )
        await runner.setup()
        await web.SockSite(runner, listener, ssl_context=tls, backlog=1024).start()
        self._runners.append(runner)

    async def stop(self) -> None:
        for runner in self._runners:
            for site in runner.sites:
                await site.stop()
        # aiohttp's own shutdown stops reading, which would strand a body that is still arriving.
        deadline = monotonic() + self._settings.drain_timeout
        while self._open and monotonic() < deadline:
            await asyncio.sleep(0.02)
        for runner in self._runners:
            await runner.cleanup()

    async def _answer(
        self, call: Call, request: web.Request, handle: Route, errors: ErrorShape
    ) -> web.StreamResponse:
        calls = self._calls
        try:
            calls.admit(call.headers)
            response = await handle(call, request)
            if isinstance(response, web.Response):
                call.holding.resize(response.content_length or 0, is_reply=True)
        except asyncio.CancelledError as cancellation:
            calls.cancelled(call, cancellation)
            raise
        except ConnectionResetError as reset:
            calls.cancelled(call, reset)
            return _hang_up(request)
        except Exception as error:
            response = error_response(calls.fail(call, error), errors)
            if request.writer.output_size:  # A stream has begun, and its client does not read.
                return _hang_up(request)
        else:
            if call.late_error:
                calls.fail(call, call.late_error)
            else:
                calls.end(call)
        if not isinstance(response, web.Response):
            return response
        response.headers["X-Request-Id"] = call.id
        if self.should_reconnect(request) or response.status == 408:
            response.force_close()
        try:
            return await self._bodies.send(request, response)
        except asyncio.CancelledError as cancellation:
            drop_frames(cancellation)
            raise
        except (RequestError, ConnectionError) as error:
            drop_frames(error)
            return _hang_up(request)

    def should_reconnect(self, request: web.Request) -> bool:
        age, now = self._settings.max_connection_age, monotonic()
        # A connection's requests all carry the task that reads it.
        is_old = bool(age) and now - self._first_seen.setdefault(request.task, now) > age
        return is_old or self.closing

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self.healthy else 503)

    async def _live(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self.alive else 503)

    async def _metrics(self, request: web.Request) -> web.Response:
        self._memory.refresh_soon()
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        names = request.query.getall("name[]", ())  # As Prometheus's own exporters take them.
        text = generate_latest(REGISTRY.restricted_registry(names) if names else REGISTRY)
        if self.with_other_metrics:
            text = await self.with_other_metrics(text)
        return web.Response(body=text, headers=headers)


def _name_of(path: str) -> str:
    """Without the pattern of a part such as `{id:...}`."""
    return re.sub(r":[^}]*", "", path)


def _hang_up(request: web.Request) -> web.Response:
    if request.transport:
        request.transport.abort()
    return web.Response()  # aiohttp wants one, and has nowhere to send it.
