"""Serves the sidecar's HTTP routes, each of which is JSON in and JSON out, from one function."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from aiohttp import web

from ..core.json_text import write
from ..core.routes import SIDECAR_ROUTES
from .calls import Call
from .errors import anthropic_error_json, error_json
from .http_server import HttpServer


def add_sidecar_routes(
    http: HttpServer, answer: Callable[[str, Call, bytes], Awaitable[bytes]], paths: Iterable[str]
) -> None:
    """`answer` takes the path and the body. For a GET, that has the query's `model`."""

    async def handle(path: str, call: Call, request: web.Request) -> web.Response:
        if request.method == "POST":
            body = await http.read_json(call, request)
        else:
            body = write({"model": request.query.get("model")})
        return web.Response(body=await answer(path, call, body), content_type="application/json")

    for path in paths:
        errors = anthropic_error_json if path.endswith("/count_tokens") else error_json
        http.add_route(SIDECAR_ROUTES[path].http_method, path, partial(handle, path), errors)
