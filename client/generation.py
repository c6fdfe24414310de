"""Clients of the generation service."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, contextmanager
from typing import Any

import grpc

from tokenside.v1 import generation_pb2 as pb
from tokenside.v1.generation_pb2_grpc import GenerationServiceStub
from tokenside.v1.prompt_pb2 import RenderedPrompt

from .connection import Async, Blocking, CallError, call_errors
from .replicas import replicas_of

_INFO = pb.GenerationServiceGetModelInfoRequest()
_SHORT_SECONDS = 10


class GenerationClient(Blocking):
    """`sampling` are the fields of `Sampling`, such as `temperature=0`."""

    default_timeout = 600
    _stub_class = GenerationServiceStub

    def generate(
        self, prompt: RenderedPrompt | pb.GenerateRequest, **sampling: Any
    ) -> Generator[pb.GenerateResponse]:
        """Closing the generator cancels the call."""
        yield from _replies(self._stub.Generate(_request(prompt, sampling), **self._how))

    def respond(self, request: pb.RespondRequest) -> Generator[pb.RespondResponse]:
        """Closing the generator cancels the call."""
        yield from _replies(self._stub.Respond(request, **self._how))

    def abort(self, request_id: str) -> None:
        """Asks each replica, as only one has the call."""
        request, how = pb.AbortRequest(request_id=request_id), _with_a_short_timeout(self._how)
        with ExitStack() as stack:
            replicas = map(self._connect_to_replica, replicas_of(self._address))
            stubs = [GenerationServiceStub(stack.enter_context(one)) for one in replicas]
            calls = [
                stub.Abort.future(request, **how) for stub in stubs or [self._stubs[self.channel]]
            ]
            errors = []
            for call in calls:
                if (error := call.exception()) is None:
                    return
                errors.append(error)
        raise _most_telling(errors)

    def release_prefill(self, body: bytes, headers: Mapping[str, str] | None = None) -> None:
        """For a client's body with `do_remote_prefill` that will not be generated from."""
        request = pb.ReleasePrefillRequest(body_json=body, headers=headers)
        with call_errors():
            self._stub.ReleasePrefill(request, **_with_a_short_timeout(self._how))

    def model_info(self) -> pb.GenerationServiceGetModelInfoResponse:
        with call_errors():
            return self._stub.GetModelInfo(_INFO, **self._how)


class AsyncGenerationClient(Async):
    """`GenerationClient` for asyncio."""

    default_timeout = 600
    _stub_class = GenerationServiceStub

    async def generate(
        self, prompt: RenderedPrompt | pb.GenerateRequest, **sampling: Any
    ) -> AsyncGenerator[pb.GenerateResponse]:
        call = self._stub.Generate(_request(prompt, sampling), **self._how)
        with _cancelled_at_the_end(call):
            async for reply in call:
                yield reply

    async def respond(self, request: pb.RespondRequest) -> AsyncGenerator[pb.RespondResponse]:
        with _cancelled_at_the_end(call := self._stub.Respond(request, **self._how)):
            async for reply in call:
                yield reply

    async def abort(self, request_id: str) -> None:
        request, how = pb.AbortRequest(request_id=request_id), _with_a_short_timeout(self._how)
        async with AsyncExitStack() as stack:
            addresses = await asyncio.to_thread(replicas_of, self._address)
            replicas = map(self._connect_to_replica, addresses)
            stubs = [
                GenerationServiceStub(await stack.enter_async_context(one)) for one in replicas
            ]
            calls: list[Any] = [
                stub.Abort(request, **how) for stub in stubs or [self._stubs[self.channel]]
            ]
            errors = []
            for call in calls:
                try:
                    await call
                except grpc.RpcError as error:
                    errors.append(error)
                else:
                    return
        raise _most_telling(errors)

    async def release_prefill(self, body: bytes, headers: Mapping[str, str] | None = None) -> None:
        request = pb.ReleasePrefillRequest(body_json=body, headers=headers)
        with call_errors():
            await self._stub.ReleasePrefill(request, **_with_a_short_timeout(self._how))

    async def model_info(self) -> pb.GenerationServiceGetModelInfoResponse:
        with call_errors():
            return await self._stub.GetModelInfo(_INFO, **self._how)


@contextmanager
def _cancelled_at_the_end(call: Any) -> Iterator[None]:
    try:
        with call_errors():
            yield
    finally:
        call.cancel()


def _replies(call: Any) -> Generator[Any]:
    with _cancelled_at_the_end(call):
        yield from call


def _with_a_short_timeout(how: dict[str, Any]) -> dict[str, Any]:
    """A replica whose machine is gone never answers."""
    return how | {"timeout": min(how["timeout"], _SHORT_SECONDS)}


def _most_telling(errors: list[Any]) -> CallError:
    """A dead replica has no calls, so it counts for less than one that does not know the ID."""
    return CallError(max(errors, key=lambda error: error.code() == grpc.StatusCode.NOT_FOUND))


def _request(
    prompt: RenderedPrompt | pb.GenerateRequest, sampling: dict[str, Any]
) -> pb.GenerateRequest:
    if isinstance(prompt, RenderedPrompt):
        return pb.GenerateRequest(prompt=prompt, sampling=pb.Sampling(**sampling))
    request = pb.GenerateRequest()
    request.CopyFrom(prompt)
    request.sampling.MergeFrom(pb.Sampling(**sampling))
    return request
