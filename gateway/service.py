"""The gateway's routes: render, generate, and answer in OpenAI's shapes."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from functools import partial

from aiohttp import web

from tokenside.v1.generation_pb2 import GenerateRequest, GenerateResponse

from ..core.errors import Reason, RequestError
from ..core.json_text import write
from ..core.limits import past_limit
from ..core.requests import Json
from ..serving.calls import Call
from ..serving.errors import error_json
from ..serving.model_list import models_response
from ..serving.server import Server
from . import shapes
from .backends import Backends, calling

Replies = AsyncIterator[tuple[int, GenerateResponse]]
Choices = Callable[[int, GenerateResponse], list[Json]]


class Gateway:
    def __init__(
        self, server: Server, backends: Backends, media_payload: str, most_choices: int
    ) -> None:
        self._server, self._backends, self._most_choices = server, backends, most_choices
        self._options = {
            "return_generation": True,
            "media_payload": f"MEDIA_PAYLOAD_{media_payload.upper()}",
        }
        self._model = ""
        server.http.add_route("POST", "/v1/chat/completions", partial(self._complete, True))
        server.http.add_route("POST", "/v1/completions", partial(self._complete, False))
        server.http.add_route("GET", "/v1/models", self._models)

    async def start(self) -> None:
        while not self._model:
            await asyncio.sleep(0.2)
            with suppress(RequestError), calling("render"):
                if await self._backends.healthy():
                    self._model = (await self._backends.render.model_info()).served_names[0]

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(1)
            await self._server.set_healthy(await self._backends.healthy())

    async def stop(self) -> None:
        await self._backends.render.close()
        await self._backends.generation.close()

    async def _models(self, _call: Call, _request: web.Request) -> web.Response:
        with calling("render"):
            return models_response(await self._backends.render.model_info())

    async def _complete(self, chat: bool, call: Call, request: web.Request) -> web.StreamResponse:
        body, render = await self._server.http.read_json(call, request), self._backends.render
        with calling("render"):  # The sidecar checks the body, so it goes there untouched.
            if chat:
                prompts = [await render.chat(body, **self._options)]
            else:
                prompts = await render.completion(body, **self._options)
        asked = json.loads(prompts[0].generation.request_json)
        sampling = json.loads(prompts[0].generation.sampling_params_json)
        if "prompt_logprobs" in sampling or (b'"echo"' in body and json.loads(body).get("echo")):
            raise RequestError("echo and prompt_logprobs are not supported.", "echo")

        del body
        call.holding.resize(0)  # From here on, the generation service's limits bound the calls.
        streaming, n, top = asked["stream"], sampling.get("n", 1), sampling.get("logprobs")
        if (count := len(prompts) * n) > self._most_choices:
            what = f"The request asks for {count} choices, and the limit is {self._most_choices}"
            raise past_limit(what, "--max-choices", "n")
        if top == -1 or sampling.get("logprob_token_ids"):
            top = sys.maxsize  # All that the engine gives.
        shape = shapes.Chat(top) if chat else shapes.Completion(top)
        head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{call.id}",
            "object": shape.chunk_object if streaming else shape.whole_object,
            "created": int(time.time()),
            "model": prompts[0].model or self._model,
        }

        def choices(prompt: int, reply: GenerateResponse) -> list[Json]:
            return [shape.choice(prompt * n + one.index, one, streaming) for one in reply.choices]

        calls = [GenerateRequest(prompt=prompt, whole=not streaming) for prompt in prompts]
        # A client that hangs up cancels this handler, and leaving the block ends its calls.
        async with aclosing(self._backends.generate(calls)) as replies:
            if not streaming:
                return await _whole(head, replies, choices)
            with_usage = bool((asked["stream_options"] or {}).get("include_usage"))
            return await _events(self._server, request, call, head, replies, choices, with_usage)


async def _whole(head: Json, replies: Replies, choices: Choices) -> web.Response:
    finished = [item async for item in replies]
    answers = sorted((one for item in finished for one in choices(*item)), key=lambda c: c["index"])
    usage = shapes.usage([reply.usage for _, reply in finished])
    body = write(head | {"choices": answers, "usage": usage})
    return web.Response(body=body, content_type="application/json")


async def _events(
    server: Server,
    request: web.Request,
    call: Call,
    head: Json,
    replies: Replies,
    choices: Choices,
    with_usage: bool,
) -> web.StreamResponse:
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    response, usages = web.StreamResponse(headers=headers | {"X-Request-Id": call.id}), []

    async def send(data: bytes) -> None:
        await response.prepare(request)  # Only now, so that a refusal still gets its own status.
        await server.http.unless_stalled(response.write(b"data: " + data + b"\n\n"))

    with suppress(ConnectionResetError):
        try:
            async for prompt, reply in replies:
                for choice in choices(prompt, reply):
                    await send(write(head | {"choices": [choice]}))
                if reply.HasField("usage"):
                    usages.append(reply.usage)
            if with_usage:
                await send(write(head | {"choices": [], "usage": shapes.usage(usages)}))
        except RequestError as error:
            if not response.prepared or error.reason is Reason.CLIENT_STALLED:
                raise
            await send(error_json(error))
        await send(b"[DONE]")
    return response
