"""The generation service's gRPC methods."""

import logging
import secrets
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from aiohttp import web
from prometheus_client import Counter, Gauge, Histogram

from tokenside.v1 import generation_pb2 as pb

from ..core.errors import Reason, RequestError
from ..core.settings import GenerationSettings, ServerSettings
from ..serving.calls import SECONDS_BUCKETS, Call
from ..serving.messages import parse
from ..serving.model_list import model_info, models_response
from ..serving.server import Server
from . import wire
from .engine import Engine

if TYPE_CHECKING:
    from ..providers.engine.answer import Answer

log = logging.getLogger(__name__)
_OPEN = Gauge("tokenside_open_generations", "Generate calls that are open")
_TOKENS = Counter("tokenside_generation_tokens", "Tokens of finished calls", ["kind"])
_FIRST_TOKEN = Histogram(
    "tokenside_first_token_seconds", "Time to the first token", buckets=SECONDS_BUCKETS
)


class Generation:
    def __init__(self, server: Server, settings: GenerationSettings) -> None:
        self._server, self._settings = server, settings
        self._engine = Engine(settings)
        self._open: dict[str, Answer] = {}
        self._choices: dict[str, int] = {}
        _OPEN.set_function(self._open.__len__)
        server.grpc.add_service(
            pb.DESCRIPTOR.services_by_name["GenerationService"],
            {
                "Generate": server.grpc.stream("Generate", self._generate),
                "Abort": server.grpc.unary("Abort", self._abort),
                "GetModelInfo": server.grpc.unary("GetModelInfo", self._info),
            },
        )
        server.http.add_route("GET", "/v1/models", self._models)

    async def start(self) -> None:
        await self._engine.start()

    async def watch(self) -> None:
        await self._engine.until_dead()
        log.error("The engine has died. This server will not recover: restart it")
        await self._server.give_up()

    async def stop(self) -> None:
        await self._engine.stop()

    async def _generate(
        self, call: Call, body: bytes, send: Callable[[bytes], Awaitable[None]]
    ) -> None:
        from ..providers.engine.answer import Answer

        if len(self._open) >= self._settings.max_concurrency:
            message = f"{len(self._open)} calls are open (--max-concurrency). Retry later."
            raise RequestError(message, None, Reason.OVERLOADED)
        model, asked = self._engine.model, parse(pb.GenerateRequest, body)
        request_id = asked.request_id or secrets.token_hex(8)
        if request_id in self._open:
            raise RequestError("That request_id is in use.", "request_id", Reason.DUPLICATE_ID)
        request = wire.read_request(asked, model.info.fingerprint, self._settings.chunking)
        answer = self._open[request_id] = Answer(model, request)
        try:
            await answer.prepare(partial(self._reserve_choices, request_id))
            async with self._engine.use() as llm, aclosing(answer.stream(llm)) as chunks:
                async for deltas, last in chunks:
                    choices = map(wire.as_choice, deltas)
                    reply = pb.GenerateResponse(request_id=request_id, choices=choices)
                    if last:
                        _finish(reply, answer, call)
                    await send(reply.SerializeToString())
        finally:
            del self._open[request_id]
            self._choices.pop(request_id, None)

    def _reserve_choices(self, request_id: str, count: int) -> None:
        """Each one that begins holds the server up for a quarter of a millisecond."""
        if (
            self._choices
            and (total := sum(self._choices.values())) + count > self._settings.max_choices
        ):
            message = f"{total} choices are being generated (--max-choices). Retry later."
            raise RequestError(message, None, Reason.OVERLOADED)
        self._choices[request_id] = count

    async def _abort(self, _call: Call, body: bytes) -> bytes:
        if (answer := self._open.get(parse(pb.AbortRequest, body).request_id)) is None:
            raise RequestError("No open call has that request_id.", "request_id", Reason.UNKNOWN_ID)
        await answer.abort()
        return b""

    async def _info(self, _call: Call, _body: bytes) -> bytes:
        return pb.GenerationServiceGetModelInfoResponse(
            model=model_info(self._engine.model.info),
            device=self._engine.model.device,
            loaded=self._engine.llm is not None,
            open_calls=len(self._open),
        ).SerializeToString()

    async def _models(self, _call: Call, _request: web.Request) -> web.Response:
        return models_response(model_info(self._engine.model.info))


def _finish(reply: pb.GenerateResponse, answer: "Answer", call: Call) -> None:
    usage = asdict(answer.usage)
    reply.usage.CopyFrom(pb.Usage(**usage))
    reply.time_to_first_token_seconds = answer.first_token_at - call.start
    _FIRST_TOKEN.observe(reply.time_to_first_token_seconds)
    for kind, count in usage.items():
        _TOKENS.labels(kind.removesuffix("_tokens")).inc(count)
    call.facts.update(usage)


async def serve(listeners: ServerSettings, settings: GenerationSettings) -> None:
    server = Server("tokenside-generate", listeners)
    await server.run(Generation(server, settings))
