"""Lets web pages of other origins call the gateway, by the rules of vLLM's own server."""

from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from ..core.settings import GatewaySettings

_OF_THE_BODY = ("content-length", "content-type")


class Cors:
    """Starlette's middleware decides, as it does in vLLM, around an app that answers nothing."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._middleware = CORSMiddleware(
            Response(),
            allow_origins=settings.allowed_origins,
            allow_credentials=settings.allow_credentials,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
        )

    def add_to(self, app: web.Application) -> None:
        app.middlewares.append(self._answer_preflights)
        app.on_response_prepare.append(self._add_headers)

    @web.middleware
    async def _answer_preflights(self, request: web.Request, handler: Handler) -> Any:
        """A browser sends no API key with these."""
        if request.method != "OPTIONS" or "Access-Control-Request-Method" not in request.headers:
            return await handler(request)
        start, body = await self._decide(request)
        return web.Response(status=start["status"], text=body["body"].decode())

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if "Origin" in request.headers:
            start, _ = await self._decide(request)
            headers = {name.decode(): value.decode("latin-1") for name, value in start["headers"]}
            response.headers.extend({k: v for k, v in headers.items() if k not in _OF_THE_BODY})

    async def _decide(self, request: web.Request) -> list[Any]:
        """The two ASGI messages of the middleware's reply: its head and its body."""
        messages: list[Any] = []

        async def keep(message: Any) -> None:
            messages.append(message)

        headers = [(name.lower(), value) for name, value in request.raw_headers]
        scope = {"type": "http", "method": request.method, "headers": headers}
        await self._middleware(scope, None, keep)  # type: ignore[arg-type]  # No body is read.
        return messages
