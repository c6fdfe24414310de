"""The classes with which `vllm serve` answers its four APIs, given a sidecar's prompts."""

import copy
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

from starlette.datastructures import State
from vllm.entrypoints.anthropic.api_router import create_messages
from vllm.entrypoints.generate.api_router import init_generate_state
from vllm.entrypoints.openai.chat_completion.api_router import create_chat_completion
from vllm.entrypoints.openai.completion.api_router import create_completion
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.openai.responses.api_router import create_responses
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.v1.engine.async_llm import AsyncLLM

from ....core.requests import Api, Json
from ..rebind import rebound
from ..stock.endpoints import Endpoint

ENDPOINTS: dict[Api, Endpoint] = {
    "chat": Endpoint(create_chat_completion),
    "completion": Endpoint(create_completion),
    "messages": Endpoint(create_messages),
    "responses": Endpoint(create_responses),
}
_NAMES_IN_STATE: dict[Api, str] = {
    "chat": "openai_serving_chat",
    "completion": "openai_serving_completion",
    "messages": "anthropic_serving_messages",
    "responses": "openai_serving_responses",
}
_ERROR_EVENTS = 'data: {"error"', "event: error\n", "event: response.failed\n"
_CLOSING_EVENTS = (
    "data: [DONE]",
    "event: message_stop\n",
    "event: response.completed\n",
    "event: response.incomplete\n",
)


class Prepared(NamedTuple):
    """What the sidecar has done of a request's work."""

    engine_inputs: list[Json]
    template_options: Json | None
    """With the sidecar's defaults, which a reasoning parser must follow."""


class ApiServers:
    def __init__(self, state: State, flags: Namespace) -> None:
        self._state, self._flags = state, flags

    @classmethod
    async def on(cls, engine: AsyncLLM, stock: ServingRender, flags: Namespace) -> Self:
        state, flags, online = State(), copy.copy(flags), copy.copy(stock.online_renderer)
        # No template runs here, and an image's options are checked where it is processed.
        online.trust_request_chat_template = online.trust_request_mm_kwargs = True
        flags.structured_outputs_config = engine.vllm_config.structured_outputs_config
        state.online_renderer, state.tool_server = online, None
        models = state.openai_serving_models = OpenAIServingModels(
            engine, stock.models.base_model_paths
        )
        models.lora_requests.update(stock.models.lora_requests)
        # The engine knows an adapter by its number, so one that a resolver finds needs a new one.
        models.lora_id_counter.inc(len(models.lora_requests))
        options = online.default_chat_template_kwargs
        await init_generate_state(engine, state, flags, None, ("generate",), options)
        state.openai_serving_responses.enable_store = False
        if flags.enable_prompt_tokens_details is None:  # The gateway's clients rely on them.
            state.openai_serving_chat.enable_prompt_tokens_details = True
            state.openai_serving_completion.enable_prompt_tokens_details = True
        return cls(state, flags)

    def state_for(
        self, api: Api, engine: Any, prepared: Prepared | None, caught: Callable[[Exception], None]
    ) -> Json:
        """For one call of the API's endpoint. With no `prepared`, vLLM renders the request.

        `caught` is told of each exception that vLLM turns into an error reply or event.
        """
        shared = getattr(self._state, _NAMES_IN_STATE[api])

        def create_error_response(message: Any, *arguments: Any, **named: Any) -> Any:
            if isinstance(message, Exception):
                caught(message)
            return shared.create_error_response(message, *arguments, **named)

        server = copy.copy(shared)
        server.engine_client, server.create_error_response = engine, create_error_response
        if prepared:
            server.online_renderer = online = _giving(
                prepared.engine_inputs, shared.online_renderer
            )
            if (options := prepared.template_options) is not None:
                server.default_chat_template_kwargs = server.chat_template_kwargs = options
                online.default_chat_template_kwargs = options
        return {_NAMES_IN_STATE[api]: server, "args": self._flags}


def is_error_event(event: str) -> bool:
    return event.startswith(_ERROR_EVENTS)


def is_closing_event(event: str) -> bool:
    return event.startswith(_CLOSING_EVENTS)


def _giving(engine_inputs: list[Json], stock: OnlineRenderer) -> OnlineRenderer:
    """A copy that checks and adjusts a request as ever, but takes these for its prompts."""

    async def render_chat(conversations: list[Any], *_: object, **__: object) -> Any:
        return conversations, engine_inputs  # `echo` reads the last message, in either form.

    async def render_completion(*_: object, **__: object) -> Any:
        return engine_inputs

    online = copy.copy(stock)
    online.renderer = renderer = copy.copy(stock.renderer)
    renderer.render_chat_async, renderer.render_cmpl_async = render_chat, render_completion
    if online.use_harmony:
        ids = engine_inputs[0]["prompt_token_ids"]
        for_chat = rebound(
            OnlineRenderer._make_request_with_harmony, render_for_completion=lambda _: ids
        )
        online._make_request_with_harmony = partial(for_chat, stock)
        online.render_responses_harmony_messages = lambda *_, **__: engine_inputs[0]
    return online
