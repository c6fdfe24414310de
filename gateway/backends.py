"""The gateway's two services: their clients, their health, and their errors in HTTP's terms."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tokenside.v1.generation_pb2 import GenerateRequest, GenerateResponse

from ..client import AsyncGenerationClient, AsyncRenderClient, CallError
from ..core.errors import Reason, RequestError


class Backends:
    def __init__(self, render: AsyncRenderClient, generation: AsyncGenerationClient) -> None:
        self.render, self.generation = render, generation

    async def healthy(self) -> bool:
        async def serving(channel: grpc.aio.Channel) -> bool:
            check = health_pb2_grpc.HealthStub(channel).Check
            try:
                reply = await check(health_pb2.HealthCheckRequest(), timeout=2)
            except grpc.RpcError:
                return False
            return reply.status == reply.SERVING

        return await serving(self.render.channel) and await serving(self.generation.channel)

    async def generate(
        self, requests: Sequence[GenerateRequest]
    ) -> AsyncGenerator[tuple[int, GenerateResponse]]:
        """The replies of all the calls as they come, each with its request's index.

        Closing this cancels the calls, which frees the engine.
        """
        replies = asyncio.Queue[tuple[int, GenerateResponse] | Exception](len(requests))

        async def pump(index: int) -> None:
            try:
                with calling("generation"):
                    async with aclosing(self.generation.generate(requests[index])) as stream:
                        async for reply in stream:
                            await replies.put((index, reply))
            except Exception as error:
                await replies.put(error)

        pumps = [asyncio.create_task(pump(index)) for index in range(len(requests))]
        try:
            running = len(pumps)
            while running:
                if isinstance(item := await replies.get(), Exception):
                    raise item
                running -= item[1].HasField("usage")
                yield item
            await asyncio.wait(pumps)  # Or the service would count them as cancelled.
        finally:
            for task in pumps:
                task.cancel()


@contextmanager
def calling(service: str) -> Iterator[None]:
    try:
        yield
    except CallError as error:
        # The service's own refusal goes to the client. A wrong key between us is not its fault.
        if error.reason in Reason.__members__ and error.reason != "BAD_API_KEY":
            raise RequestError(error.message, error.field or None, Reason[error.reason]) from None
        if error.code == grpc.StatusCode.RESOURCE_EXHAUSTED:  # From gRPC itself.
            raise RequestError(error.message, None, Reason.BODY_TOO_LARGE) from None
        message = f"The {service} service cannot be reached ({error.code.name})."
        raise RequestError(message, None, Reason.SERVICE_DOWN) from None
