"""The servers behind a gateway: their health, their replicas, and their errors in HTTP's terms."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from math import inf
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tokenside.v1.prompt_pb2 import RenderedPrompt

from ..client import AsyncGenerationClient, AsyncRenderClient, CallError
from ..core.errors import FatalError, Reason, RequestError
from ..core.requests import Api
from ..serving.server import Server

log = logging.getLogger(__name__)
T = TypeVar("T")
Client = TypeVar("Client", AsyncRenderClient, AsyncGenerationClient)

_MOST_TRIES = 3
_TURNED_AWAY = ("NOT_READY", "ENGINE_BUSY")
NOT_READY = "is not ready"
_SECONDS_BEFORE_A_WARNING = 3  # Servers that start or stop together miss each other for a moment.
_OTHER_PROTOCOL = re.compile("HTTP/2|http1|Socket closed|reset by peer|handshake", re.IGNORECASE)


class _Kind(NamedTuple):
    name: str
    service: str
    flag: str
    advice: str
    """For an address at which something else answers."""


_KINDS: dict[type, _Kind] = {
    AsyncRenderClient: _Kind(
        "render", "RenderService", "--render", "Give the --grpc address of `tokenside serve`"
    ),
    AsyncGenerationClient: _Kind(
        "generation",
        "GenerationService",
        "--generate",
        "Give the --grpc address of `tokenside generate`. For `vllm serve`, use --engine URL",
    ),
}


class Backend:
    """Knows what is wrong with a server, as of the last health check, and logs that once."""

    def __init__(self, flag: str, address: str) -> None:
        self.flag, self.address = flag, address
        self.problem: str | None = None
        """The end of a sentence that begins with the server."""
        self._warn_at = inf

    async def is_healthy(self) -> bool:
        if (problem := await self._find_problem()) != self.problem:
            is_worth_a_warning = problem not in (None, NOT_READY)
            self._warn_at = monotonic() + _SECONDS_BEFORE_A_WARNING if is_worth_a_warning else inf
        if monotonic() > self._warn_at:
            log.warning("The server at %s %s %s", self.flag, self.address, problem)
            self._warn_at = inf
        self.problem = problem
        return not problem

    async def _find_problem(self) -> str | None:
        raise NotImplementedError


async def wait_until_healthy(server: Server, *backends: Backend) -> None:
    """Meanwhile the gateway's refusals say what it is waiting for."""
    while not all(await asyncio.gather(*(one.is_healthy() for one in backends))):
        problems = [f"The server at {one.flag} {one.problem}." for one in backends if one.problem]
        server.set_start_delay(" ".join(problems))
        await asyncio.sleep(0.2)


async def render(
    client: AsyncRenderClient, api: Api, body: bytes, **options: Any
) -> list[RenderedPrompt]:
    if api == "completion":
        return await client.completion(body, **options)
    calls = {"chat": client.chat, "messages": client.messages, "responses": client.responses}
    return [await calls[api](body, **options)]


class Replicas(Backend, Generic[Client]):
    """Of the sidecar, or of the generation service."""

    def __init__(self, kind: type[Client], address: str, **how: Any) -> None:
        self._kind = _KINDS[kind]
        if address.startswith(("http://", "https://")):
            raise FatalError(f"{self._kind.flag} takes HOST:PORT, not a URL. {self._kind.advice}")
        super().__init__(self._kind.flag, address)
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

    async def _find_problem(self) -> str | None:
        asked = health_pb2.HealthCheckRequest(service=f"tokenside.v1.{self._kind.service}")
        for _ in range(2):  # The first may reach a replica just as it goes.
            check = health_pb2_grpc.HealthStub(self._client.best_channel()).Check
            try:
                reply = await check(asked, timeout=2)
            except grpc.RpcError as error:
                problem = self._problem_behind(error)
                continue
            if reply.status == reply.SERVING:
                return None
            problem = NOT_READY
        return problem

    def _problem_behind(self, error: grpc.RpcError) -> str:
        if error.code() in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNIMPLEMENTED):
            return f"speaks gRPC, but is no {self._kind.name} service. {self._kind.advice}"
        if _OTHER_PROTOCOL.search(error.details() or ""):
            return f"does not speak gRPC, or differs in its use of TLS. {self._kind.advice}"
        return "cannot be reached"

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
        message = f"The {self._kind.name} service cannot be reached ({error.code.name})."
        return RequestError(message, None, Reason.SERVICE_DOWN)

    async def close(self) -> None:
        await self._client.close()
