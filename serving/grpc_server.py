"""The gRPC listeners. Handlers take and give bytes.

Every method is registered as if it took a stream. That is the same on the wire, and it leaves the
reading to the handler, which can refuse a call before its message has cost any memory.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, cast

import grpc
from google.protobuf.descriptor import ServiceDescriptor

from ..core.errors import RequestError
from ..core.settings import ServerSettings
from .calls import Call, Calls
from .grpc_keyless import KeylessServices
from .grpc_messages import Context, GrpcMessages, refuse
from .inflate import body_limit
from .stalls import Patience

Unary = Callable[[Call, bytes], Awaitable[bytes]]
Send = Callable[[bytes], Awaitable[None]]
Stream = Callable[[Call, bytes, Send], Awaitable[None]]
Receive = Callable[[Patience], Awaitable[bytes | None]]
"""Gives the call's next message, or None after its last."""
Duplex = Callable[[Call, Receive, Send], Awaitable[None]]

_MOST_PENDING_CALLS = 100_000


class GrpcServer:
    def __init__(self, settings: ServerSettings, calls: Calls) -> None:
        self._calls, self._limit = calls, body_limit(settings)
        self._messages = GrpcMessages(calls)
        self._keyless = KeylessServices(calls, self._messages)
        self.set_healthy = self._keyless.set_healthy
        for handler in logging.getLogger().handlers:
            handler.addFilter(_is_not_about_a_lost_client)
        self.server = grpc.aio.server(options=list(_options(settings).items()))

    def add_service(self, service: ServiceDescriptor, handlers: Mapping[str, Any]) -> None:
        """`handlers` come from `unary`, `stream` and `duplex`."""
        self._keyless.service_names.append(service.full_name)
        self._register(service.full_name, handlers)

    def unary(self, method: str, handle: Unary) -> Any:
        async def answer(call: Call, context: Context) -> bytes:
            reply = await handle(call, await self._request(call, context))
            self._messages.hold_until_read(call, context, reply)
            return reply

        return grpc.stream_unary_rpc_method_handler(self._served(method, answer))

    def stream(self, method: str, handle: Stream) -> Any:
        async def answer(call: Call, context: Context) -> None:
            async def send(reply: bytes) -> None:
                call.holding.resize(0)  # The request has been taken in.
                await self._messages.write(context, reply)

            with self._messages.streaming(context):
                request = await self._request(call, context)
                await self._messages.read_end(call, context)
                await handle(call, request, send)
            call.holding.resize(0)

        return grpc.stream_stream_rpc_method_handler(self._served(method, answer))

    def duplex(self, method: str, handle: Duplex) -> Any:
        async def answer(call: Call, context: Context) -> None:
            receive = partial(self._messages.read, call, context, self._limit)
            with self._messages.streaming(context):
                await handle(call, receive, partial(self._messages.write, context))
            call.holding.resize(0)

        return grpc.stream_stream_rpc_method_handler(self._served(method, answer))

    async def start(self) -> None:
        for service, handlers in self._keyless.handlers().items():
            self._register(service, handlers)
        await self.server.start()

    async def stop(self, grace_seconds: float) -> None:
        self._keyless.end_watches()
        await self.server.stop(grace_seconds)

    def _served(
        self, method: str, answer: Callable[[Call, Context], Awaitable[Any]]
    ) -> Callable[[object, Context], Awaitable[Any]]:
        calls = self._calls

        async def serve(_requests: object, context: Context) -> Any:
            headers = cast(dict[str, str], dict(context.invocation_metadata() or ()))
            call = calls.begin(method, headers)
            if (remaining := context.time_remaining()) is not None:
                call.deadline = call.start + remaining
            try:
                calls.admit(headers)
                reply = await answer(call, context)
            except asyncio.CancelledError as cancellation:
                calls.cancelled(call, cancellation)
                raise
            except Exception as error:
                refusal = calls.fail(call, error)
            else:
                calls.end(call)
                return reply
            await refuse(call, context, refusal)

        return serve

    async def _request(self, call: Call, context: Context) -> bytes:
        if (request := await self._messages.read(call, context, self._limit)) is None:
            raise RequestError("The call has no message.")
        return request

    def _register(self, service: str, handlers: Mapping[str, Any]) -> None:
        generic = grpc.method_handlers_generic_handler(service, dict(handlers))
        self.server.add_generic_rpc_handlers([generic])


def _is_not_about_a_lost_client(record: logging.LogRecord) -> bool:
    """grpcio logs an error if a connection closes in the middle of a reply."""
    return "ExecuteBatchError" not in record.getMessage()


def _options(settings: ServerSettings) -> dict[str, int]:
    timeout_ms = min(int(settings.client_timeout * 1000), 2**31 - 1)
    options = {
        "grpc.so_reuseport": 0,  # Or a second server would silently share the port.
        "grpc.max_receive_message_length": min(settings.max_body_bytes, 2**31 - 1),
        # gRPC has one size limit for the whole server, and would inflate up to it, outside the
        # budget: a call of 80 KB in gzip would cost 256 MB. So `inflate.py` does the inflating.
        "grpc.per_message_decompression": 0,
        # Past these, gRPC cancels the calls of a burst before any handler has seen them.
        "grpc.server.max_pending_requests": _MOST_PENDING_CALLS,
        "grpc.server.max_pending_requests_hard_limit": _MOST_PENDING_CALLS,
        # Pings find a client that has frozen.
        "grpc.keepalive_time_ms": timeout_ms,
        "grpc.keepalive_timeout_ms": timeout_ms,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.max_ping_strikes": 0,  # Never hang up on a client for its pings.
        # These take a tenth off the cost of receiving a large request.
        "grpc.enable_channelz": 0,
        "grpc.http2.max_frame_size": (1 << 24) - 1,
        "grpc.experimental.tcp_read_chunk_size": 1 << 20,
        "grpc.experimental.tcp_min_read_chunk_size": 1 << 18,
    }
    if settings.max_connection_age:
        options["grpc.max_connection_age_ms"] = int(settings.max_connection_age * 1000)
    return options
