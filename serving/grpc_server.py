"""The gRPC listeners, with health and reflection. Handlers take and give bytes.

Every method is registered as if it took a stream. The wire is the same, and its request is then
read by the handler, which can refuse or drop the client first.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from typing import Any, cast

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from ..core.errors import RequestError
from ..core.settings import ServerSettings
from .calls import Call, Calls
from .errors import Context, abort
from .hang_up import hang_up_soon
from .inflate import inflate, looks_compressed
from .messages import parse
from .stalls import Patience

Unary = Callable[[Call, bytes], Awaitable[bytes]]
Stream = Callable[[Call, bytes, Callable[[bytes], Awaitable[None]]], Awaitable[None]]

_MOST_PENDING_CALLS = 100_000


class GrpcServer:
    def __init__(self, settings: ServerSettings, calls: Calls) -> None:
        self._settings, self._calls = settings, calls
        self._services: list[str] = []
        self._health, self._stopping = health.aio.HealthServicer(), asyncio.Event()
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_about_a_lost_client)
        self.server = grpc.aio.server(options=list(_options(settings).items()))

    def add_service(
        self, service: ServiceDescriptor, handlers: Mapping[str, "grpc.RpcMethodHandler[Any, Any]"]
    ) -> None:
        self._services.append(service.full_name)
        self._register(service.full_name, handlers)

    def unary(self, method: str, handle: Unary) -> "grpc.RpcMethodHandler[Any, Any]":
        async def answer(call: Call, context: Context) -> bytes:
            reply = await handle(call, await self._request(call, context))
            call.holding.resize(2 * len(reply), is_reply=True)  # gRPC makes a copy.
            self._hold_until_read(call, context, len(reply))
            return reply

        return grpc.stream_unary_rpc_method_handler(self._served(method, answer))

    def stream(self, method: str, handle: Stream) -> "grpc.RpcMethodHandler[Any, Any]":
        async def answer(call: Call, context: Context) -> None:
            async def send(reply: bytes) -> None:
                call.holding.resize(0)  # The request has been taken in.
                await self._calls.unless_stalled(context.write(reply), Patience.TIMEOUT)

            await handle(call, await self._request(call, context), send)
            call.holding.resize(0)

        return grpc.stream_stream_rpc_method_handler(self._served(method, answer))

    async def start(self) -> None:
        await self.set_healthy(False)  # The health servicer starts out as SERVING.
        self._add_health_and_reflection()
        await self.server.start()

    async def stop(self, grace_seconds: float) -> None:
        self._stopping.set()
        await self.server.stop(grace_seconds)

    async def set_healthy(self, healthy: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", *self._services):
            await self._health.set(name, states.SERVING if healthy else states.NOT_SERVING)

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
                calls.admit(call)
                reply = await answer(call, context)
            except BaseException as error:
                call.holding.resize(0)
                await abort(context, calls.fail(call, error), call.id)
            calls.end(call)
            return reply

        return serve

    async def _request(self, call: Call, context: Context) -> bytes:
        if (request := await self._next_message(call, context, Patience.TIMEOUT)) is None:
            raise RequestError("The call has no message.")
        return request

    async def _next_message(self, call: Call, context: Context, patience: Patience) -> bytes | None:
        message = await self._calls.unless_stalled(context.read(), patience, None)
        if not isinstance(message, bytes):
            return None
        call.holding.resize(len(message))
        if looks_compressed(message):
            return await inflate(message, call.holding, self._settings)
        return message

    def _hold_until_read(self, call: Call, context: Context, size: int) -> None:
        stalls, task = self._calls.stalls, asyncio.current_task()
        transfer = stalls.begin(
            lambda _why: hang_up_soon(context.peer()), size, Patience.WHILE_THERE_IS_ROOM
        )

        def release(_task: object) -> None:
            stalls.end(transfer)
            call.holding.resize(0)

        assert task  # It ends once the reply has left.
        task.add_done_callback(release)

    def _add_health_and_reflection(self) -> None:
        """These need no key and are not counted, but their messages are read with the same care."""
        names = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflect = reflection.aio.ReflectionServicer(names).ServerReflectionInfo

        async def check_or_watch(handle: Any, _requests: object, context: Context) -> Any:
            request = await self._read_apart(
                health_pb2.HealthCheckRequest, context, Patience.TIMEOUT
            )
            return await handle(request or health_pb2.HealthCheckRequest(), context)

        async def watch(request: Any, context: Context) -> None:
            """It never ends by itself, so it would hold up the server's end."""
            watching = self._health.Watch(request, context)
            tasks = [asyncio.create_task(one) for one in (watching, self._stopping.wait())]
            try:
                await next(asyncio.as_completed(tasks))
            finally:
                for task in tasks:
                    task.cancel()

        async def questions(context: Context) -> AsyncIterator[Any]:
            kind = reflection_pb2.ServerReflectionRequest
            while (question := await self._read_apart(kind, context, Patience.ENDLESS)) is not None:
                yield question

        async def describe(_requests: object, context: Context) -> None:
            async for reply in reflect(questions(context), context):
                await context.write(reply)

        how: Any = {"response_serializer": lambda reply: reply.SerializeToString()}
        unary, stream = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        self._register(reflection.SERVICE_NAME, {"ServerReflectionInfo": stream(describe, **how)})
        self._register(
            health.SERVICE_NAME,
            {
                "Check": unary(partial(check_or_watch, self._health.Check), **how),
                "Watch": stream(partial(check_or_watch, watch), **how),
            },
        )

    async def _read_apart(self, kind: Any, context: Context, patience: Patience) -> Any:
        call = self._calls.begin("", {})
        try:
            message = await self._next_message(call, context, patience)
            return None if message is None else parse(kind, message)
        except RequestError as error:
            await abort(context, error, call.id)
        finally:
            call.holding.resize(0)

    def _register(
        self, service: str, handlers: Mapping[str, "grpc.RpcMethodHandler[Any, Any]"]
    ) -> None:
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
        "grpc.per_message_decompression": 0,  # gRPC would inflate outside the budget.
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
