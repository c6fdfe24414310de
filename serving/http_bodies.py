"""Reads requests' bodies and writes replies over HTTP, within the budget and the time limit."""

from collections.abc import Awaitable
from typing import TypeVar

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from ..core.errors import MALFORMED, RequestError
from ..core.settings import ServerSettings
from .calls import Call, Calls
from .inflate import body_limit, decoded_body, wrongly_encoded
from .stalls import Patience

T = TypeVar("T")

_PIECE_BYTES = 256 << 10
"""A client has `--client-timeout` to move this much."""


class HttpBodies:
    def __init__(self, settings: ServerSettings, calls: Calls) -> None:
        self._limit, self._calls = body_limit(settings), calls

    async def read_json(self, call: Call, request: web.Request) -> bytes:
        """The bytes of a JSON body that is within the limit."""
        if request.content_type != "application/json":
            raise RequestError("Content-Type must be application/json.", kind=MALFORMED)
        return await self.read_body(call, request)

    async def read_body(self, call: Call, request: web.Request) -> bytes:
        """As `read_json`, for a body of any type."""
        self._limit.check(request.content_length or 0)
        pieces: list[bytes] = []
        try:
            while not request.content.at_eof():
                reading = self._next_piece(call, request)
                pieces.append(await self._unless_stalled(reading))
        except (web.RequestPayloadError, HttpProcessingError):
            raise wrongly_encoded() from None
        body = b"".join(pieces)
        pieces.clear()
        encoding = request.headers.get("Content-Encoding", "")
        return await decoded_body(body, encoding, call.holding, self._limit)

    async def send(self, request: web.Request, whole: web.Response) -> web.StreamResponse:
        """Returns once the kernel has all of the reply, which must have been charged."""
        body, transport = whole.body, request.transport
        if not (isinstance(body, bytes) and len(body) > _PIECE_BYTES and transport):
            await whole.prepare(request)
            await self._unless_stalled(whole.write_eof())
            return whole
        response = web.StreamResponse(status=whole.status, headers=whole.headers)
        response.content_length = len(body)
        if whole.keep_alive is False:
            response.force_close()
        transport.set_write_buffer_limits(1)  # With 0, uvloop's TLS would never write again.
        await response.prepare(request)
        for start in range(0, len(body), _PIECE_BYTES):
            piece = memoryview(body)[start : start + _PIECE_BYTES]
            await self._unless_stalled(response.write(piece))
        await self._unless_stalled(response.write_eof())
        return response

    def _unless_stalled(self, moving: Awaitable[T]) -> Awaitable[T]:
        return self._calls.unless_stalled(moving, Patience.WHILE_THERE_IS_ROOM)

    async def _next_piece(self, call: Call, request: web.Request) -> bytes:
        chunks, goal = [], call.holding.size + _PIECE_BYTES
        while call.holding.size < goal and (chunk := await request.content.readany()):
            self._limit.check(size := call.holding.size + len(chunk))
            call.holding.resize(size)
            chunks.append(chunk)
        return b"".join(chunks)
