"""The gateway's two services: their replicas, their health, and their errors in HTTP's terms."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ..client import AsyncGenerationClient, AsyncRenderClient, CallError
from ..core.errors import Reason, RequestError

T = TypeVar("T")
Client = TypeVar("Client", AsyncRenderClient, AsyncGenerationClient)

_MOST_TRIES = 3
_TURNED_AWAY = ("NOT_READY", "ENGINE_BUSY")


class Replicas(Generic[Client]):
    def __init__(self, name: str, kind: type[Client], address: str, **how: Any) -> None:
        self._name, self.address = name, address
        self._client: Client = kind(address, check_health=True, **how)

    async def call(
        self,
        headers: Mapping[str, str],
        ask: Callable[[Client], Awaitable[T]],
        may_repeat: bool = True,
    ) -> T:
        """Asks again, and so another replica, if one turns it away or is lost before it answers."""
        client, has_lost_one = self._client.with_metadata(headers), False
        for _ in range(_MOST_TRIES if may_repeat else 1):
            try:
                return await ask(client)
            except CallError as error:
                refusal = self.as_refusal(error)
                if error.code != grpc.StatusCode.UNAVAILABLE:
                    break
                if error.reason not in _TURNED_AWAY:
                    # The request may be what ends them. A sidecar has itself tried two workers.
                    if has_lost_one or error.reason == "WORKER_LOST":
                        break
                    has_lost_one = True
        raise refusal

    async def any_is_healthy(self) -> bool:
        for _ in range(2):  # The first may reach one just as it goes.
            check = health_pb2_grpc.HealthStub(self._client.best_channel()).Check
            try:
                reply = await check(health_pb2.HealthCheckRequest(), timeout=2)
            except grpc.RpcError:
                continue
            if reply.status == reply.SERVING:
                return True
        return False

    def as_refusal(self, error: CallError) -> RequestError:
        # The service's own refusal goes to the client. A wrong key between us is not its fault.
        if error.reason in Reason.__members__ and error.reason != "BAD_API_KEY":
            return RequestError(
                error.message,
                error.field or None,
                Reason[error.reason],
                status=int(error.metadata.get("http_status", 0)),
                kind=error.metadata.get("error_type"),
            )
        if error.code == grpc.StatusCode.RESOURCE_EXHAUSTED:  # From gRPC itself.
            return RequestError(error.message, None, Reason.BODY_TOO_LARGE)
        message = f"The {self._name} service cannot be reached ({error.code.name})."
        return RequestError(message, None, Reason.SERVICE_DOWN)

    async def close(self) -> None:
        await self._client.close()
