"""The generation service's gRPC methods."""

import logging
import secrets
from collections.abc import Callable
from contextlib import aclosing
from typing import TYPE_CHECKING

from aiohttp import web
from prometheus_client import Counter, Gauge, Histogram

from tokenside.v1 import generation_pb2 as pb

from ..core.errors import Reason, RequestError
from ..core.json_text import write
from ..core.settings import GenerationSettings, ServerSettings
from ..serving.calls import SECONDS_BUCKETS, Call
from ..serving.grpc_server import Send
from ..serving.messages import parse
from ..serving.model_list import model_info, models_response
from ..serving.server import Server
from . import wire
from .engine import Engine
from .open_calls import OpenCalls
from .remote_prefill import release_prefill, releasing_prefill

if TYPE_CHECKING:
    from ..providers.engine.answer import Answer
    from ..providers.engine.exchange import Exchange

log = logging.getLogger(__name__)

_OPEN = Gauge("tokenside_open_generations", "Generate and Respond calls that are open")
_TOKENS = Counter("tokenside_generation_tokens", "Tokens of finished calls", ["kind"])
_FIRST_TOKEN = Histogram(
    "tokenside_first_token_seconds", "Time to the first token", buckets=SECONDS_BUCKETS
)


class Generation:
    def __init__(self, server: Server, settings: GenerationSettings) -> None:
        self._server, self._settings = server, settings
        self._engine = Engine(settings)
        self._open = OpenCalls(settings)
        self._answers: dict[str, Answer] = {}
        _OPEN.set_function(self._open.__len__)
        server.grpc.add_service(
            pb.DESCRIPTOR.services_by_name["GenerationService"],
            {
                "Generate": server.grpc.stream("Generate", self._generate),
                "Respond": server.grpc.stream("Respond", self._respond),
                "ReleasePrefill": server.grpc.unary("ReleasePrefill", self._release_prefill),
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

    async def _generate(self, call: Call, body: bytes, send: Send) -> None:
        asked = parse(pb.GenerateRequest, body)
        async with releasing_prefill(self._engine, asked.prompt.generation.request_json) as taken:
            await self._stream_tokens(call, asked, send, taken)

    async def _respond(self, call: Call, body: bytes, send: Send) -> None:
        asked = parse(pb.RespondRequest, body)
        async with releasing_prefill(self._engine, asked.body_json, asked.headers) as taken:
            await self._stream_http_reply(call, asked, send, taken)

    async def _release_prefill(self, _call: Call, body: bytes) -> bytes:
        asked = parse(pb.ReleasePrefillRequest, body)
        await release_prefill(self._engine, asked.body_json, asked.headers)
        return b""

    async def _stream_tokens(
        self, call: Call, asked: pb.GenerateRequest, send: Send, taken: Callable[[], None]
    ) -> None:
        from ..providers.engine.answer import Answer

        model, request_id = self._engine.model, asked.request_id or secrets.token_hex(8)
        if request_id in self._answers:
            raise RequestError("That request_id is in use.", "request_id", Reason.DUPLICATE_ID)
        with self._open.one_more() as reserve_choices:
            request = wire.read_request(asked, model.info.fingerprint, self._settings.chunking)
            answer = Answer(model, request, self._server.onward_headers(call))
            self._answers[request_id] = answer
            try:
                await answer.prepare(reserve_choices)
                async with self._engine.use() as llm, aclosing(answer.stream(llm, taken)) as chunks:
                    async for choices, last in chunks:
                        reply = pb.GenerateResponse(request_id=request_id, choices=choices)
                        if last:
                            _complete(reply, answer, call)
                        await send(reply.SerializeToString())
            finally:
                del self._answers[request_id]

    async def _stream_http_reply(
        self, call: Call, asked: pb.RespondRequest, send: Send, taken: Callable[[], None]
    ) -> None:
        with self._open.one_more() as reserve_choices:
            exchange, headers = self._exchange(call, asked)
            await exchange.prepare()
            async with self._engine.use() as llm:
                servers = self._engine.api_servers
                reply = exchange.reply(llm, servers, headers, reserve_choices, taken)
                async with aclosing(reply):
                    is_first = True
                    async for piece, last in reply:
                        if last:
                            _count(call, exchange.engine.usage, exchange.engine.first_token_at)
                        own_headers = exchange.reply_headers if is_first else None
                        message = pb.RespondResponse(body=piece, headers=own_headers, last=last)
                        await send(message.SerializeToString())
                        is_first = False

    def _exchange(self, call: Call, asked: pb.RespondRequest) -> tuple["Exchange", dict[str, str]]:
        from ..providers.engine.exchange import Exchange

        model, onward = self._engine.model, self._server.onward_headers(call)
        api, body, headers = wire.read_client_request(asked, onward)
        prompts = wire.read_prompts(asked, model.info.fingerprint, self._settings.chunking)
        return Exchange(model, api, body, prompts), headers

    async def _abort(self, _call: Call, body: bytes) -> bytes:
        if (answer := self._answers.get(parse(pb.AbortRequest, body).request_id)) is None:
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


def _complete(last_reply: pb.GenerateResponse, answer: "Answer", call: Call) -> None:
    last_reply.usage.CopyFrom(answer.usage)
    last_reply.time_to_first_token_seconds = answer.first_token_at - call.start
    if answer.kv_transfer_params:
        last_reply.kv_transfer_params_json = write(answer.kv_transfer_params).decode()
    if answer.ec_transfer_params:
        last_reply.ec_transfer_params_json = write(answer.ec_transfer_params).decode()
    _count(call, answer.usage, answer.first_token_at)


def _count(call: Call, usage: pb.Usage, first_token_at: float) -> None:
    _FIRST_TOKEN.observe(max(first_token_at - call.start, 0))
    for kind in ("prompt", "completion", "cached"):
        count = call.facts[f"{kind}_tokens"] = getattr(usage, f"{kind}_tokens")
        _TOKENS.labels(kind).inc(count)


async def serve(listeners: ServerSettings, settings: GenerationSettings) -> None:
    server = Server("tokenside-generate", listeners)
    await server.run(Generation(server, settings))
