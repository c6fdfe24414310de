"""The HTTP listeners: the service's own routes, and health and metrics."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable
from time import monotonic
from weakref import WeakKeyDictionary

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ..core.errors import MALFORMED, Reason, RequestError
from ..core.settings import ServerSettings
from .calls import Call, Calls
from .counting import current_metrics
from .errors import error_response

Route = Callable[[Call, web.Request], Awaitable[web.StreamResponse]]


class HttpServer:
    def __init__(self, settings: ServerSettings, calls: Calls) -> None:
        self.healthy = False
        self.alive = True
        self.closing = False
        """Whether to ask clients to reconnect, and so to find another replica."""
        self._settings, self._calls = settings, calls
        self._open = 0
        self._routes: list[web.RouteDef] = []
        self._runners: list[web.AppRunner] = []
        self._first_seen = WeakKeyDictionary[asyncio.Task[None], float]()

    def add_route(self, method: str, path: str, handle: Route) -> None:
        calls = self._calls

        async def serve(request: web.Request) -> web.StreamResponse:
            call = calls.begin(path, request.headers)
            self._open += 1
            try:
                calls.admit(call)
                response = await handle(call, request)
            except BaseException as error:
                response = error_response(calls.fail(call, error))
            else:
                calls.end(call)
            finally:
                self._open -= 1
            response.headers["X-Request-Id"] = call.id
            if self.closing or self._is_old(request, call.start):
                response.force_close()
            return response

        self._routes.append(web.route(method, path, serve))

    async def read_json(self, request: web.Request) -> bytes:
        """The bytes of a JSON body that is within the limit."""
        if request.content_type != "application/json":
            raise RequestError("Content-Type must be application/json.", kind=MALFORMED)
        try:
            if (request.content_length or 0) <= self._settings.max_body_bytes:
                return await request.read()
        except web.HTTPRequestEntityTooLarge:
            pass
        except (web.RequestPayloadError, HttpProcessingError):
            raise RequestError("The body is cut short or wrongly encoded.", "body") from None
        raise RequestError(
            f"The body is over {self._settings.max_body_mb:g} MiB. "
            "Send less, or raise --max-body-mb.",
            "body",
            Reason.BODY_TOO_LARGE,
        )

    async def start(self, listener: socket.socket, tls: ssl.SSLContext | None, admin: bool) -> None:
        routes = [
            web.get("/health", self._health),
            web.get("/live", self._live),
            web.get("/metrics", self._metrics),
            *(() if admin else self._routes),
        ]
        known = ", ".join(f"{route.method} {route.path}" for route in routes)

        async def unknown(request: web.Request) -> web.Response:
            status = 405 if any(route.path == request.path for route in routes) else 404
            message = f"There is no such route here. The routes are: {known}."
            return error_response(
                RequestError(message, None, Reason.ROUTE_NOT_FOUND, status=status)
            )

        app = web.Application(client_max_size=self._settings.max_body_bytes + 1)
        app.add_routes([*routes, web.route("*", "/{path:.*}", unknown)])
        runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=2,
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

    def _is_old(self, request: web.Request, now: float) -> bool:
        age = self._settings.max_connection_age
        # A connection's requests all carry the task that reads it.
        return bool(age) and now - self._first_seen.setdefault(request.task, now) > age

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self.healthy else 503)

    async def _live(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self.alive else 503)

    async def _metrics(self, _: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=current_metrics(), headers=headers)
