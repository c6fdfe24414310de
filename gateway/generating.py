"""The gateway that renders on a sidecar, and passes on the generation service's reply."""

import asyncio
import json
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from functools import partial
from itertools import count
from typing import Any

import msgspec
from aiohttp import web

from tokenside.v1.generation_pb2 import RespondRequest, RespondResponse
from tokenside.v1.prompt_pb2 import RenderedPrompt

from ..client import AsyncGenerationClient, AsyncRenderClient, CallError
from ..core.errors import Reason, RequestError
from ..core.json_text import write
from ..core.limits import past_limit
from ..core.routes import API_OF_PATH
from ..core.settings import GatewaySettings
from ..serving.calls import Call
from ..serving.engine_drift import EngineDrift
from ..serving.server import Server
from .apis import APIS
from .backends import Replicas, render, wait_until_healthy
from .forwarding.rule import Rule
from .sidecar_routes import SidecarRoutes, adopt_the_bodys_id

Replies = AsyncGenerator[RespondResponse]

_COMPARE_EVERY_SECONDS = 30
_HEADERS_FOR_VLLM = (
    "x-request-id",
    "x-session-id",
    "x-vllm-priority",
    "x-data-parallel-rank",
    "endpoint-load-metrics-format",
)
# The generation service gives these before it has read a call, and so cannot release its prefill.
_MAY_NOT_HAVE_BEEN_READ = Reason.NOT_READY, Reason.OVERLOADED, Reason.BODY_TOO_LARGE


class _Peeked(msgspec.Struct):
    kv_transfer_params: Any = None


class GeneratingGateway:
    def __init__(
        self,
        server: Server,
        sidecars: Replicas[AsyncRenderClient],
        generation: Replicas[AsyncGenerationClient],
        settings: GatewaySettings,
    ) -> None:
        self._server, self._sidecars, self._generation = server, sidecars, generation
        self._most_choices = settings.max_choices
        self.rule = Rule(sidecars, None, settings.sidecar_timeout, server.onward_headers)
        """For `--ext-proc`, which then only counts."""
        self._drift = EngineDrift(generation.address)
        self._options = {
            "return_generation": True,
            "media_payload": f"MEDIA_PAYLOAD_{settings.media_payload.upper()}",
        }
        for path, api in API_OF_PATH.items():
            server.http.add_route("POST", path, partial(self._complete, path), APIS[api].error_body)
        SidecarRoutes(server, sidecars, settings).serve_all()
        server.http.add_route("*", "/v1/responses/{id:.+}", _no_stored_responses)

    async def start(self) -> None:
        await wait_until_healthy(self._server, self._sidecars, self._generation)

    async def watch(self) -> None:
        for second in count():
            if second % _COMPARE_EVERY_SECONDS == 0:
                await self._compare_versions()
            await asyncio.sleep(1)
            self._server.set_healthy(await self._is_healthy())

    async def stop(self) -> None:
        await self._sidecars.close()
        await self._generation.close()

    async def _is_healthy(self) -> bool:
        return await self._sidecars.is_healthy() and await self._generation.is_healthy()

    async def _compare_versions(self) -> None:
        """Each service answers from one of its replicas, so a mixed pool shows only at times."""
        with suppress(RequestError, TimeoutError):
            async with asyncio.timeout(2):
                sidecar = await self._sidecars.call({}, AsyncRenderClient.model_info)
                engine = await self._generation.call({}, AsyncGenerationClient.model_info)
            self._drift.report_versions(sidecar.vllm_version, [engine.model.vllm_version])

    async def _complete(self, path: str, call: Call, request: web.Request) -> web.StreamResponse:
        first, rest = await self._begin(path, call, request)
        # A client that hangs up cancels this handler, and leaving the block ends its call.
        async with aclosing(rest):
            if first.headers["content-type"].startswith("text/event-stream"):
                return await self._stream(path, call, request, first, rest)
            return web.Response(body=await _body_of(first, rest), headers=dict(first.headers))

    async def _begin(
        self, path: str, call: Call, request: web.Request
    ) -> tuple[RespondResponse, Replies]:
        body = await self._server.http.read_json(call, request)
        adopt_the_bodys_id(call, body)
        onward, headers = self._server.onward_headers(call), _for_vllm(request.headers)
        prefill = _remote_prefill_of(body)
        try:
            prompts = await self._sidecars.call(
                onward, lambda client: render(client, API_OF_PATH[path], body, **self._options)
            )
            self._check_choices(prompts)
        except (RequestError, asyncio.CancelledError):
            if prefill:
                await asyncio.shield(self._release_prefill(onward, prefill, headers))
            raise
        asked = RespondRequest(path=path, body_json=body, prompts=prompts, headers=headers)

        async def until_first_reply(client: AsyncGenerationClient) -> tuple[Any, Replies]:
            replies = client.respond(asked)
            return await anext(replies), replies

        call.holding.resize(0)  # From here on, the generation service's limits bound the calls.
        try:  # The blocks of a remote prefill can be fetched only once.
            return await self._generation.call(onward, until_first_reply, may_repeat=not prefill)
        except RequestError as error:
            if prefill and error.reason in _MAY_NOT_HAVE_BEEN_READ:
                await asyncio.shield(self._release_prefill(onward, prefill, headers))
            raise

    async def _release_prefill(
        self, onward: Mapping[str, str], body: bytes, headers: dict[str, str]
    ) -> None:
        with suppress(RequestError):  # The client is to get the request's own refusal.
            await self._generation.call(
                onward, lambda client: client.release_prefill(body, headers)
            )

    def _check_choices(self, prompts: list[RenderedPrompt]) -> None:
        sampling = json.loads(prompts[0].generation.sampling_params_json)
        if (choices := len(prompts) * sampling.get("n", 1)) > self._most_choices:
            what = f"The request asks for {choices} choices, and the limit is {self._most_choices}"
            raise past_limit(what, "--max-choices", "n")

    async def _stream(
        self, path: str, call: Call, request: web.Request, first: RespondResponse, rest: Replies
    ) -> web.StreamResponse:
        own_headers = {"Cache-Control": "no-cache", "X-Request-Id": call.id}
        response = web.StreamResponse(headers=dict(first.headers) | own_headers)
        unless_stalled = self._server.http.unless_stalled
        await response.prepare(request)
        await unless_stalled(response.write(await _body_of(first, rest)))
        try:
            async for reply in rest:
                await unless_stalled(response.write(await _body_of(reply, rest)))
        except CallError as error:
            call.late_error = self._generation.as_refusal(error)
            await unless_stalled(
                response.write(APIS[API_OF_PATH[path]].error_events(call.late_error))
            )
        return response


async def _body_of(reply: RespondResponse, rest: Replies) -> bytes:
    if reply.last:
        with suppress(CallError):
            await anext(rest, None)  # Or a client that leaves with it would cancel the call.
    return reply.body


def _remote_prefill_of(body: bytes) -> bytes | None:
    """A body with which to release the request's remote prefill, if it has one."""
    if b'"do_remote_prefill"' not in body:
        return None
    try:
        params = msgspec.json.decode(body, type=_Peeked).kv_transfer_params
    except (ValueError, RecursionError):  # Python's parser, which vLLM uses, takes more.
        return body
    has_one = isinstance(params, dict) and params.get("do_remote_prefill")
    return write({"kv_transfer_params": params}) if has_one else None


def _for_vllm(headers: Mapping[str, str]) -> dict[str, str]:
    given = {name: headers[name] for name in _HEADERS_FOR_VLLM if name in headers}
    return {name: value for name, value in given.items() if value.isascii() and value.isprintable()}


async def _no_stored_responses(_call: Call, _request: web.Request) -> web.Response:
    message = "Stored responses are not supported. Send the whole history each time."
    raise RequestError(message, None, Reason.ROUTE_NOT_FOUND)
