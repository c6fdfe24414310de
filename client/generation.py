"""Clients of the generation service."""

from collections.abc import AsyncGenerator, Generator
from functools import cached_property
from typing import Any

from tokenside.v1 import generation_pb2 as pb
from tokenside.v1.generation_pb2_grpc import GenerationServiceStub
from tokenside.v1.prompt_pb2 import RenderedPrompt

from .connection import Async, Blocking, call_errors

_INFO = pb.GenerationServiceGetModelInfoRequest()


class GenerationClient(Blocking):
    """`sampling` are the fields of `Sampling`, such as `temperature=0`."""

    default_timeout = 600

    @cached_property
    def _stub(self) -> GenerationServiceStub:
        return GenerationServiceStub(self.channel)

    def generate(
        self, prompt: RenderedPrompt | pb.GenerateRequest, **sampling: Any
    ) -> Generator[pb.GenerateResponse]:
        """Closing the generator cancels the call."""
        call = self._stub.Generate(_request(prompt, sampling), **self._how)
        try:
            with call_errors():
                yield from call
        finally:
            call.cancel()

    def abort(self, request_id: str) -> None:
        with call_errors():
            self._stub.Abort(pb.AbortRequest(request_id=request_id), **self._how)

    def model_info(self) -> pb.GenerationServiceGetModelInfoResponse:
        with call_errors():
            return self._stub.GetModelInfo(_INFO, **self._how)


class AsyncGenerationClient(Async):
    """`GenerationClient` for asyncio."""

    default_timeout = 600

    @cached_property
    def _stub(self) -> Any:
        return GenerationServiceStub(self.channel)

    async def generate(
        self, prompt: RenderedPrompt | pb.GenerateRequest, **sampling: Any
    ) -> AsyncGenerator[pb.GenerateResponse]:
        call = self._stub.Generate(_request(prompt, sampling), **self._how)
        try:
            with call_errors():
                async for reply in call:
                    yield reply
        finally:
            call.cancel()

    async def abort(self, request_id: str) -> None:
        with call_errors():
            await self._stub.Abort(pb.AbortRequest(request_id=request_id), **self._how)

    async def model_info(self) -> pb.GenerationServiceGetModelInfoResponse:
        with call_errors():
            return await self._stub.GetModelInfo(_INFO, **self._how)


def _request(
    prompt: RenderedPrompt | pb.GenerateRequest, sampling: dict[str, Any]
) -> pb.GenerateRequest:
    if isinstance(prompt, RenderedPrompt):
        return pb.GenerateRequest(prompt=prompt, sampling=pb.Sampling(**sampling))
    request = pb.GenerateRequest()
    request.CopyFrom(prompt)
    request.sampling.MergeFrom(pb.Sampling(**sampling))
    return request
