"""The gRPC listeners, with health and reflection. Handlers take and give bytes."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, cast

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ..core.settings import ServerSettings
from .calls import Call, Calls
from .errors import Context, abort

Unary = Callable[[Call, bytes], Awaitable[bytes]]
Stream = Callable[[Call, bytes, Callable[[bytes], Awaitable[None]]], Awaitable[None]]


class GrpcServer:
    def __init__(self, settings: ServerSettings, calls: Calls) -> None:
        self._calls = calls
        self._services: list[str] = []
        self._health = health.aio.HealthServicer()
        options = {
            "grpc.so_reuseport": 0,  # Or a second server would silently share the port.
            "grpc.max_receive_message_length": min(settings.max_body_bytes, 2**31 - 1),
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
        self.server = grpc.aio.server(options=list(options.items()))

    def add_service(
        self, service: ServiceDescriptor, handlers: Mapping[str, "grpc.RpcMethodHandler[Any, Any]"]
    ) -> None:
        self._services.append(service.full_name)
        generic = grpc.method_handlers_generic_handler(service.full_name, dict(handlers))
        self.server.add_generic_rpc_handlers([generic])

    def unary(self, method: str, handle: Unary) -> "grpc.RpcMethodHandler[Any, Any]":
        return grpc.unary_unary_rpc_method_handler(self._served(method, handle, streams=False))

    def stream(self, method: str, handle: Stream) -> "grpc.RpcMethodHandler[Any, Any]":
        return grpc.unary_stream_rpc_method_handler(self._served(method, handle, streams=True))

    def _served(
        self, method: str, handle: Callable[..., Awaitable[Any]], streams: bool
    ) -> Callable[[bytes, Context], Awaitable[Any]]:
        calls = self._calls

        async def serve(request: bytes, context: Context) -> Any:
            call = self._begin(method, context)
            try:
                calls.admit(call)
                reply = await (
                    handle(call, request, context.write) if streams else handle(call, request)
                )
            except BaseException as error:
                await abort(context, calls.fail(call, error), call.id)
            calls.end(call)
            return reply

        return serve

    def _begin(self, method: str, context: Context) -> Call:
        headers = cast(dict[str, str], dict(context.invocation_metadata() or ()))
        call = self._calls.begin(method, headers)
        if (remaining := context.time_remaining()) is not None:
            call.deadline = call.start + remaining
        return call

    async def start(self) -> None:
        await self.set_healthy(False)  # The health servicer starts out as SERVING.
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        names = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.server)
        await self.server.start()

    async def set_healthy(self, healthy: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", *self._services):
            await self._health.set(name, states.SERVING if healthy else states.NOT_SERVING)
