"""gRPC's health and reflection services. Anyone may call them, so a call must cost little."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from ..core.errors import Reason, RequestError
from .calls import Call, Calls, drop_frames
from .grpc_messages import Context, GrpcMessages, refuse
from .inflate import BodyLimit
from .messages import parse
from .stalls import Patience

_LIMIT = BodyLimit(4096, "A health or reflection request may hold 4 KiB.")
# A connection always gets this many calls of each method, so that no stranger's open calls can make
# a server look unhealthy. To grpcio, all the clients of a Unix socket are one connection.
_OWN_CALLS_OF_A_CONNECTION, _SHARED_CALLS = 2, 256


class KeylessServices:
    """grpcio's health servicer holds a lock while it writes to a watcher, so one that does not read
    would keep the server from changing its health, and from stopping. Hence the code here.
    """

    def __init__(self, calls: Calls, messages: GrpcMessages) -> None:
        self.service_names: list[str] = []
        """The server's own services."""
        self._calls, self._messages = calls, messages
        self._is_healthy = self._is_stopping = False
        self._changed = asyncio.Event()
        self._calls_by_connection, self._shared_calls = Counter[object](), 0

    def handlers(self) -> dict[str, dict[str, Any]]:
        """By service and method."""
        unary, stream = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        return {
            health.SERVICE_NAME: {
                "Check": unary(self._served(self._check)),
                "Watch": stream(self._served(self._watch)),
            },
            reflection.SERVICE_NAME: {"ServerReflectionInfo": stream(self._served(self._reflect))},
        }

    def set_healthy(self, healthy: bool) -> None:
        if healthy != self._is_healthy:
            self._is_healthy = healthy
            self._wake_watches()

    def end_watches(self) -> None:
        """A watch never ends by itself, so it would hold up the server's end."""
        self._is_stopping = True
        self._wake_watches()

    def _wake_watches(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _check(self, call: Call, context: Context) -> bytes:
        status = self._health_of(await self._service_asked_about(call, context))
        if status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "There is no such service.")
        reply: bytes = HealthCheckResponse(status=status).SerializeToString()
        self._messages.hold_until_read(call, context, reply)
        return reply

    async def _watch(self, call: Call, context: Context) -> None:
        service, last_sent = await self._service_asked_about(call, context), None
        await self._messages.read_end(call, context)
        while (status := self._health_of(service)) != last_sent or not self._is_stopping:
            if status == last_sent:
                await self._changed.wait()
            else:
                reply = HealthCheckResponse(status=(last_sent := status))
                await self._messages.write(context, reply.SerializeToString())

    async def _reflect(self, call: Call, context: Context) -> None:
        async def questions() -> AsyncIterator[Any]:
            # A tool such as grpcurl keeps this call open for as long as it runs.
            read = self._messages.read
            while (message := await read(call, context, _LIMIT, Patience.ENDLESS)) is not None:
                yield parse(ServerReflectionRequest, message)

        names = [*self.service_names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        servicer = reflection.aio.ReflectionServicer(names)
        async for reply in servicer.ServerReflectionInfo(questions(), context):
            await self._messages.write(context, reply.SerializeToString())

    async def _service_asked_about(self, call: Call, context: Context) -> str:
        message = await self._messages.read(call, context, _LIMIT)
        return parse(HealthCheckRequest, message or b"").service

    def _health_of(self, service: str) -> Any:
        if service and service not in self.service_names:
            return HealthCheckResponse.SERVICE_UNKNOWN
        return HealthCheckResponse.SERVING if self._is_healthy else HealthCheckResponse.NOT_SERVING

    def _served(
        self, answer: Callable[[Call, Context], Awaitable[Any]]
    ) -> Callable[[object, Context], Awaitable[Any]]:
        async def serve(_requests: object, context: Context) -> Any:
            call = self._calls.begin_keyless()
            try:
                self._count_until_it_ends((context.peer(), answer))
                return await answer(call, context)
            except RequestError as error:
                refusal = drop_frames(error)
            await refuse(call, context, refusal)

        return serve

    def _count_until_it_ends(self, connection: object) -> None:
        """Raises `RequestError` if there is no room for the current call."""
        open_calls = self._calls_by_connection
        if open_calls[connection] >= _OWN_CALLS_OF_A_CONNECTION:
            if self._shared_calls >= _SHARED_CALLS:
                message = "Too many health and reflection calls are open. End some of yours."
                raise RequestError(message, None, Reason.OVERLOADED)
            self._shared_calls += 1
        open_calls[connection] += 1

        def release(_task: object) -> None:
            open_calls[connection] -= 1
            if open_calls[connection] >= _OWN_CALLS_OF_A_CONNECTION:
                self._shared_calls -= 1
            elif not open_calls[connection]:
                del open_calls[connection]

        task = asyncio.current_task()
        assert task
        task.add_done_callback(release)
