"""One client's HTTP request, answered by `vllm serve`'s own code from a sidecar's prompts."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import cast

from starlette.datastructures import State
from starlette.responses import Response, StreamingResponse
from vllm.v1.engine.async_llm import AsyncLLM

from ...core.errors import RequestError
from ...core.generation import GenerationRequest
from ...core.json_text import check_is_text
from ...core.requests import Api, Json
from ..upstream.generation.api_servers import (
    ENDPOINTS,
    ApiServers,
    Prepared,
    is_closing_event,
    is_error_event,
)
from ..upstream.stock.refusals import blaming_the_request
from .guarded_engine import GuardedEngine
from .inputs import engine_input
from .model import EngineModel
from .outputs import as_refusal

_NO_STORE = "No response is stored. Send the whole history each time."
_NO_TEXT = "Only the prompt's tokens come this far. /tokenize and /detokenize give its text."
_REFUSED_IF_TRUE: dict[Api, dict[str, str]] = {
    "chat": {"return_prompt_text": _NO_TEXT},
    "responses": {
        "store": _NO_STORE,
        "background": _NO_STORE,
        "enable_response_messages": _NO_TEXT,
    },
}
"""The sidecar has refused others, such as `previous_response_id`."""


class Exchange:
    engine: GuardedEngine

    def __init__(
        self, model: EngineModel, api: Api, body: Json, prompts: list[GenerationRequest]
    ) -> None:
        self._model, self._api, self._prompts = model, api, prompts
        if api == "responses":
            _check_for_responses(body)
        self._request = ENDPOINTS[api].validate(body)
        self._caught: Exception | None = None
        self.reply_headers: dict[str, str] = {}
        for field, way_out in _REFUSED_IF_TRUE.get(api, {}).items():
            if field in body and getattr(self._request, field):
                raise RequestError(f"{field} is not supported. {way_out}", field)

    async def prepare(self) -> None:
        """Makes the checks that need no engine."""
        # An echo needs the prompt's text as vLLM cut it. A completion has no template or images.
        if self._api == "completion" and self._request.echo:
            self._prepared = None
            return
        inputs = [await engine_input(self._model, prompt) for prompt in self._prompts]
        options = (self._prompts[0].parse_context or {}).get("chat_template_kwargs")
        self._prepared = Prepared(inputs, options if type(options) is dict else None)

    async def reply(
        self,
        engine: AsyncLLM,
        servers: ApiServers,
        headers: Mapping[str, str],
        reserve_choices: Callable[[int], None],
        taken: Callable[[], None],
    ) -> AsyncGenerator[tuple[bytes, bool]]:
        """Each piece of the body, and whether it is the last. An error is raised, and no event."""
        self.engine = GuardedEngine(engine, self._prompts[0].chunking, reserve_choices, taken)
        state = servers.state_for(self._api, self.engine, self._prepared, self._remember)
        try:
            response = await self._begin(state, headers)
            self.reply_headers = dict(response.headers)
            self.reply_headers.pop("content-length", None)
            if isinstance(response, StreamingResponse):
                events = cast(AsyncGenerator[str], response.body_iterator)
                async with aclosing(events), aclosing(self._checked(events)) as pieces:
                    async for piece in pieces:
                        yield piece
            else:
                yield bytes(response.body), True
        finally:
            await self.engine.release()

    async def _begin(self, state: State, headers: Mapping[str, str]) -> Response:
        try:
            return await ENDPOINTS[self._api].call(self._request, state, headers)
        except Exception as error:
            task = asyncio.current_task()
            if task and task.cancelling():  # vLLM catches that, and returns an error.
                raise asyncio.CancelledError from None
            cause = self.engine.dead_error if self.engine.errored else error
            if failure := self.engine.failure or as_refusal(cause):
                raise failure from None
            if isinstance(error, RequestError) and error.status >= 500:  # Anthropic's route.
                raise RuntimeError("vLLM's route failed") from self._caught or error
            if self.engine.first_token_at:  # The request was accepted, so a parser is at fault.
                raise
            with blaming_the_request():
                raise

    async def _checked(self, events: AsyncGenerator[str]) -> AsyncGenerator[tuple[bytes, bool]]:
        """Holds events back until the engine has taken the request, which it may still refuse."""
        held: list[str] = []
        async for event in events:
            if is_error_event(event) or self.engine.failure:
                raise self.engine.failure or self._caught or RuntimeError("vLLM's stream failed")
            held.append(event)
            is_keep_alive = event.startswith(":")
            if (self.engine.first_token_at or is_keep_alive) and not is_closing_event(event):
                yield "".join(held).encode(), False
                held.clear()
        yield "".join(held).encode(), True

    def _remember(self, error: Exception) -> None:
        self._caught = error


def _check_for_responses(body: Json) -> None:
    if body.get("conversation"):  # vLLM lacks the field, and would answer without the history.
        raise RequestError(f"conversation is not supported. {_NO_STORE}", "conversation")
    for field in body.keys() - {"input"}:  # The reply repeats them.
        check_is_text(body[field], field)
