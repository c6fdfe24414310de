"""The classes with which `vllm serve` answers its four APIs, given a sidecar's prompts."""

import copy
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

from starlette.datastructures import State
from vllm.entrypoints.anthropic.api_router import create_messages
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.openai.chat_completion.api_router import create_chat_completion
from vllm.entrypoints.openai.completion.api_router import create_completion
from vllm.entrypoints.openai.responses.api_router import create_responses
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.v1.engine.async_llm import AsyncLLM

from ....core.requests import Api, Json
from ..copies import rebound
from ..stock.app_state import skip_warm_up
from ..stock.endpoints import Endpoint
from ..version import at_least

FOLLOWS = {
    "generation": [
        "vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat._effective_chat_template_kwargs",
        "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses._effective_chat_template_kwargs",
    ],
}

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
    def __init__(self, state: State) -> None:
        self._state = state
        self.adapters = dict(state.openai_serving_models.lora_requests)

    @classmethod
    async def on(cls, engine: AsyncLLM, flags: Namespace) -> Self:
        state, flags = State(), copy.copy(flags)
        # No template runs here, and an image's options are checked where it is processed.
        flags.trust_request_chat_template = flags.trust_request_mm_kwargs = True
        flags.enable_log_requests = flags.enable_scale_out = False
        flags.structured_outputs_config = engine.vllm_config.structured_outputs_config
        skip_warm_up(engine.renderer)
        await init_app_state(engine, state, flags, ("generate",))
        state.openai_serving_responses.enable_store = False
        if flags.enable_prompt_tokens_details is None:  # The gateway's clients rely on them.
            state.openai_serving_chat.enable_prompt_tokens_details = True
            state.openai_serving_completion.enable_prompt_tokens_details = True
        return cls(state)

    def state_for(
        self, api: Api, engine: Any, prepared: Prepared | None, caught: Callable[[Exception], None]
    ) -> State:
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
            server.online_renderer = _giving(prepared.engine_inputs, shared.online_renderer)
            if prepared.template_options is not None:
                _set_template_defaults(server, prepared.template_options)
        return State({_NAMES_IN_STATE[api]: server, "args": self._state.args})


def is_error_event(event: str) -> bool:
    return event.startswith(_ERROR_EVENTS)


def is_closing_event(event: str) -> bool:
    return event.startswith(_CLOSING_EVENTS)


def _set_template_defaults(server: Any, options: Json) -> None:
    """The server, its `online_renderer` and the renderer in that must be copies."""
    online = server.online_renderer
    if at_least(0, 36):
        config = copy.copy(online.renderer.chat_template_config)
        config.default_chat_template_kwargs = options
        online.renderer.set_chat_template_config(config)
        server.renderer = online.renderer
    else:
        server.default_chat_template_kwargs = server.chat_template_kwargs = options
        online.default_chat_template_kwargs = options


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
