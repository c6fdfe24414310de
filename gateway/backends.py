"""The gateway's two services: their replicas, their health, and their errors in HTTP's terms."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ..client import AsyncGenerationClient, AsyncRenderClient, CallError
from ..core.errors import Reason, RequestError

T = TypeVar("T")
Client = TypeVar("Client", AsyncRenderClient, AsyncGenerationClient)


class Replicas(Generic[Client]):
    def __init__(self, name: str, kind: type[Client], address: str, **how: Any) -> None:
        self._name = name
        self._healthy: Client = kind(address, check_health=True, **how)
        # The last resort: one that is draining still serves, and one that is not says why.
        self._any: Client = kind(address, check_health=False, **how)

    async def call(self, headers: Mapping[str, str], ask: Callable[[Client], Awaitable[T]]) -> T:
        """Asks again, and so another replica, if one is lost before `ask` returns."""
        for client in (self._healthy, self._healthy, self._any):
            try:
                return await ask(client.with_metadata(headers))
            except CallError as error:
                refusal = self.as_refusal(error)
                # WORKER_LOST comes after a retry of the sidecar's own.
                if error.code != grpc.StatusCode.UNAVAILABLE or error.reason == "WORKER_LOST":
                    break
        raise refusal

    async def any_is_healthy(self) -> bool:
        check = health_pb2_grpc.HealthStub(self._healthy.channel).Check
        for _ in range(2):  # The first may reach one just as it goes.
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
        if error.code == grpc.StatusCode.UNIMPLEMENTED:
            message = f"The {self._name} service is older than the gateway. Upgrade it first."
        return RequestError(message, None, Reason.SERVICE_DOWN)

    async def close(self) -> None:
        await self._healthy.close()
        await self._any.close()
