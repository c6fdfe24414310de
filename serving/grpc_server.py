"""The gRPC listeners, with health and reflection. Handlers take and give bytes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from ..core.errors import RequestError
from ..core.settings import ServerSettings
from .calls import Call, Calls
from .errors import grpc_status
from .grpc_core import CoreServer, Rpc, Status
from .hang_up import hang_up_soon
from .inflate import inflate, looks_compressed
from .messages import parse
from .stalls import Patience

Unary = Callable[[Call, bytes], Awaitable[bytes]]
Stream = Callable[[Call, bytes, Callable[[bytes], Awaitable[None]]], Awaitable[None]]
Handler = Callable[[Rpc], Awaitable[None]]

_MOST_PENDING_CALLS = 100_000


class GrpcServer:
    def __init__(self, settings: ServerSettings, calls: Calls) -> None:
        self._settings, self._calls = settings, calls
        self._services: list[str] = []
        self._handlers: dict[str, Handler] = {}
        self._health, self._stopping = health.aio.HealthServicer(), asyncio.Event()
        self.server = CoreServer(_options(settings), self._serve, self._is_welcome)

    def add_service(self, service: ServiceDescriptor, handlers: Mapping[str, Handler]) -> None:
        self._services.append(service.full_name)
        self._register(service.full_name, handlers)

    def unary(self, method: str, handle: Unary) -> Handler:
        async def answer(call: Call, rpc: Rpc) -> bytes:
            reply = await handle(call, await self._request(call, rpc))
            call.holding.resize(2 * len(reply), is_reply=True)  # gRPC makes a copy.
            return reply

        return partial(self._serve_call, method, answer)

    def stream(self, method: str, handle: Stream) -> Handler:
        async def answer(call: Call, rpc: Rpc) -> None:
            async def send(reply: bytes) -> None:
                call.holding.resize(0)  # The request has been taken in.
                await self._calls.unless_stalled(rpc.write(reply), Patience.TIMEOUT)

            await handle(call, await self._request(call, rpc), send)
            call.holding.resize(0)

        return partial(self._serve_call, method, answer)

    async def start(self) -> None:
        await self.set_healthy(False)  # The health servicer starts out as SERVING.
        self._add_health_and_reflection()
        self.server.start()

    async def stop(self, grace_seconds: float) -> None:
        self._stopping.set()
        await self.server.stop(grace_seconds)

    async def set_healthy(self, healthy: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", *self._services):
            await self._health.set(name, states.SERVING if healthy else states.NOT_SERVING)

    def _is_welcome(self, rpc: Rpc) -> bool:
        """A call that will be refused must not get to send its message."""
        try:
            self._calls.admit(rpc.headers)
        except RequestError:
            return False
        return rpc.method in self._handlers

    async def _serve(self, rpc: Rpc) -> None:
        if handler := self._handlers.get(rpc.method):
            await handler(rpc)
        else:
            await rpc.finish(Status(grpc.StatusCode.UNIMPLEMENTED, "Method not found!"))

    async def _serve_call(
        self, method: str, answer: Callable[[Call, Rpc], Awaitable[bytes | None]], rpc: Rpc
    ) -> None:
        calls = self._calls
        call = calls.begin(method, rpc.headers)
        call.deadline = rpc.deadline
        try:
            calls.admit(call.headers)
            reply = await answer(call, rpc)
        except BaseException as error:
            call.holding.resize(0)
            return await rpc.finish(grpc_status(calls.fail(call, error), call.id))
        calls.end(call)
        await (rpc.finish() if reply is None else self._hold_until_read(call, rpc, reply))

    async def _hold_until_read(self, call: Call, rpc: Rpc, reply: bytes) -> None:
        stalls = self._calls.stalls
        transfer = stalls.begin(
            lambda _why: hang_up_soon(rpc.peer()), len(reply), Patience.WHILE_THERE_IS_ROOM
        )
        try:
            await rpc.finish(last_message=reply)
        finally:
            stalls.end(transfer)
            call.holding.resize(0)

    async def _request(self, call: Call, rpc: Rpc) -> bytes:
        if (request := await self._next_message(call, rpc, Patience.TIMEOUT)) is None:
            raise RequestError("The call has no message.")
        return request

    async def _next_message(self, call: Call, rpc: Rpc, patience: Patience) -> bytes | None:
        if (message := await self._calls.unless_stalled(rpc.read(), patience, None)) is None:
            return None
        call.holding.resize(len(message))
        if looks_compressed(message):
            return await inflate(message, call.holding, self._settings)
        return message

    def _add_health_and_reflection(self) -> None:
        """These need no key and are not counted, but their messages are read with the same care."""
        names = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflect = reflection.aio.ReflectionServicer(names).ServerReflectionInfo

        async def health_request(rpc: Rpc) -> Any:
            kind = health_pb2.HealthCheckRequest
            return await self._read_apart(kind, rpc, Patience.TIMEOUT) or kind()

        async def check(rpc: Rpc) -> None:
            reply = await self._health.Check(await health_request(rpc), _Context(rpc))
            await rpc.finish(last_message=reply.SerializeToString())

        async def watch(rpc: Rpc) -> None:
            """It never ends by itself, so it would hold up the server's end."""
            watching = self._health.Watch(await health_request(rpc), _Context(rpc))
            tasks = [asyncio.create_task(one) for one in (watching, self._stopping.wait())]
            try:
                await next(asyncio.as_completed(tasks))
            finally:
                for task in tasks:
                    task.cancel()
            await rpc.finish()

        async def questions(rpc: Rpc) -> AsyncIterator[Any]:
            kind = reflection_pb2.ServerReflectionRequest
            while (question := await self._read_apart(kind, rpc, Patience.ENDLESS)) is not None:
                yield question

        async def describe(rpc: Rpc) -> None:
            async for reply in reflect(questions(rpc), None):
                await rpc.write(reply.SerializeToString())
            await rpc.finish()

        self._register(reflection.SERVICE_NAME, {"ServerReflectionInfo": describe})
        self._register(health.SERVICE_NAME, {"Check": check, "Watch": watch})

    async def _read_apart(self, kind: Any, rpc: Rpc, patience: Patience) -> Any:
        call = self._calls.begin("", {})
        try:
            message = await self._next_message(call, rpc, patience)
            return None if message is None else parse(kind, message)
        except RequestError as error:
            refusal = grpc_status(error, call.id)
        finally:
            call.holding.resize(0)
        await rpc.abort(refusal)

    def _register(self, service: str, handlers: Mapping[str, Handler]) -> None:
        self._handlers |= {f"/{service}/{name}": one for name, one in handlers.items()}


class _Context:
    """As much of `grpc.aio`'s context as the health servicer uses."""

    def __init__(self, rpc: Rpc) -> None:
        self._rpc = rpc

    async def write(self, message: Message) -> None:
        await self._rpc.write(message.SerializeToString())

    async def abort(self, code: grpc.StatusCode) -> NoReturn:
        await self._rpc.abort(Status(code))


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
