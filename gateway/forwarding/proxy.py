"""The HTTP face of the rule: sends requests on to the engine, and its replies back."""

from collections.abc import AsyncIterator, Mapping
from functools import partial

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from ...core.errors import Reason, RequestError
from ...core.routes import API_OF_PATH, ENGINE_ROUTES
from ...serving.budget import Holding
from ...serving.calls import Call
from ...serving.errors import anthropic_error_json, error_json
from ...serving.server import Server
from .engine import Engine
from .rule import COUNT_HEADER, Rule

_OF_ONE_CONNECTION = frozenset(
    {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
    | {"proxy-authenticate", "proxy-authorization"}
)
_OF_THE_CLIENTS_BODY = frozenset({"content-encoding", "content-length", "expect"})


class Proxy:
    def __init__(self, server: Server, engine: Engine, rule: Rule, engine_key: str | None) -> None:
        """With an `engine_key`, the engine gets that in place of each client's own."""
        self._server, self._engine, self._rule, self._engine_key = server, engine, rule, engine_key
        for path, method in ENGINE_ROUTES.items():
            errors = anthropic_error_json if path.startswith("/v1/messages") else error_json
            server.http.add_route(method, path, partial(self._forward, path), errors)

    async def _forward(self, route: str, call: Call, request: web.Request) -> web.StreamResponse:
        try:
            reply = await self._send_on(route, call, request)
        except (aiohttp.ClientError, OSError) as error:
            if request.transport is None:  # It was the client's connection that failed.
                raise ConnectionResetError from None
            message = f"The engine cannot be reached ({type(error).__name__})."
            raise RequestError(message, None, Reason.SERVICE_DOWN) from None
        # A client that hangs up cancels this handler, and leaving the block hangs up on the engine.
        async with reply:
            return await self._pass_back(call, request, reply)

    async def _send_on(
        self, route: str, call: Call, request: web.Request
    ) -> aiohttp.ClientResponse:
        headers = _end_to_end(request.headers, {*_OF_THE_CLIENTS_BODY, "host", COUNT_HEADER})
        if self._engine_key:
            headers.popall("x-api-key", None)
            headers["Authorization"] = f"Bearer {self._engine_key}"
        if self._server.has_traces:
            onward = self._server.onward_headers(call)
            headers.update({name: text for name, text in onward.items() if name != "x-request-id"})
        body = await self._body(route, call, request, headers) if request.method == "POST" else None
        query = request.rel_url.raw_query_string
        return await self._engine.send(request.method, request.path, headers, body, query)

    async def _body(
        self, route: str, call: Call, request: web.Request, headers: CIMultiDict[str]
    ) -> AsyncIterator[bytes]:
        """Adds the headers that describe it."""
        sent = await self._server.http.read_body(call, request)
        body, count = await self._rule.apply(call, API_OF_PATH.get(route), sent)
        headers["Content-Length"] = str(len(body))
        if count is not None:
            headers[COUNT_HEADER] = str(count)
        return _freed_once_sent([body], call.holding)

    async def _pass_back(
        self, call: Call, request: web.Request, reply: aiohttp.ClientResponse
    ) -> web.StreamResponse:
        # The gateway's own flags decide which web pages may call it.
        names = map(str.lower, reply.headers)
        headers = _end_to_end(reply.headers, {n for n in names if n.startswith("access-control-")})
        response = web.StreamResponse(status=reply.status, reason=reply.reason, headers=headers)
        if self._server.http.should_reconnect(request):
            response.force_close()
        call.facts["status"] = reply.status
        if reply.status >= 500:
            call.late_error = RequestError("The engine failed.", None, Reason.ENGINE_FAILED)
        await response.prepare(request)
        while True:
            try:
                piece = await reply.content.readany()
            except (aiohttp.ClientError, OSError):  # The client is cut off, as by the engine.
                raise RequestError("The engine was lost.", None, Reason.SERVICE_DOWN) from None
            if not piece:
                return response
            await self._server.http.unless_stalled(response.write(piece))


async def _freed_once_sent(pieces: list[bytes], holding: Holding) -> AsyncIterator[bytes]:
    """aiohttp would keep plain bytes for as long as the answer lasts."""
    yield pieces.pop()
    holding.resize(0)


def _end_to_end(headers: Mapping[str, str], others_to_drop: set[str]) -> CIMultiDict[str]:
    named = {name.strip() for name in headers.get("Connection", "").lower().split(",")}
    dropped = _OF_ONE_CONNECTION | named | others_to_drop
    return CIMultiDict([pair for pair in headers.items() if pair[0].lower() not in dropped])
