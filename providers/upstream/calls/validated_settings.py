"""vLLM's work on a request's settings, done once for all the requests that share them.

vLLM has no call that takes only settings. So it is given the settings with a placeholder
conversation of one message, and a placeholder prompt of one token. What is left to do for each
request is what depends on its real prompt: mostly `max_tokens`.
"""

from math import inf
from typing import Any

import msgspec
from vllm.entrypoints.anthropic.protocol import AnthropicCountTokensRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.inputs import tokens_input
from vllm.parser.utils import count_chat_history_tool_calls
from vllm.renderers import ChatParams, TokenizeParams

from ....core.fast_paths import StepAside
from ....core.packed_ids import pack
from ....core.requests import Api, Json, RenderRequest
from ....core.results import Rendered
from ..conversations.messages import Message
from ..stock.refusals import blaming_the_request, unless_refused
from ..stock.serving import check_model_name, settings_as_json
from ..stock.token_routes import as_chat_request, render_for_tokens, token_limits, tokenize_whole
from . import direct_reply
from .paused_call import PausedCall, PromptSpec, pausing

FOLLOWS = {
    "history": [
        "vllm.renderers.online_renderer:OnlineRenderer.render_chat",
        "vllm.renderers.online_renderer:OnlineRenderer.render_responses",
        "vllm.renderers.online_renderer:OnlineRenderer.preprocess_chat",
        "vllm.renderers.online_renderer:_reused_prompt_token_ids",
        "vllm.entrypoints.scale_out.render.serving:ServingRender.render_messages_request",
        "vllm.entrypoints.scale_out.render.serving:ServingRender.render_responses_request",
        "vllm.entrypoints.scale_out.render.serving:ServingRender._build_parse_context",
        "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest",
        "vllm.entrypoints.openai.responses.protocol:ResponsesRequest",
        "vllm.entrypoints.anthropic.protocol:AnthropicMessagesRequest",
        "vllm.entrypoints.serve.tokenize.protocol:TokenizeChatRequest",
        "vllm.entrypoints.serve.tokenize.serving:ServingTokenization.create_tokenize",
        "vllm.parser.utils:count_history_tool_calls",
        "vllm.sampling_params:SamplingParams._verify_args",
    ],
}

_NO_LIMITS = TokenizeParams(max_total_tokens=None)


def with_placeholder_conversation(api: Api, body: Json, tool_changes: list[Json]) -> Json:
    """`tool_changes` are the real conversation's messages or items that add or remove tools."""
    messages = [*tool_changes, {"role": "user", "content": "a"}]
    return body | {"input" if api == "responses" else "messages": messages}


class SettingsValidator:
    def __init__(self, stock: ServingRender) -> None:
        self._serving = pausing(stock)
        # Harmony makes its prompt without a renderer. These two give it the placeholder instead.
        online = self._serving.online_renderer
        online._make_request_with_harmony = lambda _, with_tools, **__: (
            with_tools,
            [_placeholder_prompt()],
        )
        online.render_responses_harmony_messages = lambda *_, **__: _placeholder_prompt()

    async def validate(self, api: Api, body: Any, last: Message) -> "ValidatedSettings":
        """`body` is vLLM's request model, with the placeholder conversation. Parsers change it."""
        serving, online = self._serving, self._serving.online_renderer
        request = await as_chat_request(serving, body) if api == "messages" else body
        if "prompt_token_ids" in (request.kv_transfer_params or ()):
            raise StepAside("token_ids")
        continues = api != "responses" and request.continue_final_message
        if api == "responses":
            call = PausedCall(serving.render_responses_request(request))
        elif request.use_beam_search:
            raise StepAside("request")
        else:
            await check_model_name(serving, request)
            if continues:  # A parser may read the message that is to be continued.
                request.messages = [last.fresh()]
            call = PausedCall(online.render_chat(request, skip_mm_cache=True))
        spec = await call.until_prompt_is_needed()
        result = unless_refused(await call.finish([_placeholder_prompt()]))
        if spec is None and api == "responses":
            limits = request.build_tok_params(serving.model_config)
            spec = PromptSpec([request], ChatParams(), limits, {})
        elif spec is None:
            spec = PromptSpec([request, result[0]], ChatParams(), _NO_LIMITS, {})
        validated = ValidatedSettings(serving, body, request, spec, reusable=not continues)
        if api == "responses":
            validated.vllm_reply = result
        if api == "responses" and not online.use_harmony:
            for message in spec.inputs[:-1]:
                is_found = message["role"] == "tool"
                (validated.found_tools if is_found else validated.opening).append(Message(message))
        return validated

    async def validate_for_tokens(self, body: Any) -> "ValidatedSettings":
        """As `validate`, for a route that wants only the tokens."""
        serving, chat = self._serving, None
        if isinstance(body, AnthropicCountTokensRequest):
            chat = await as_chat_request(serving, body)
        elif serving.online_renderer.use_harmony:
            chat = body.to_chat_completion_request()
        call = PausedCall[Any](
            render_for_tokens(serving, chat, body) if chat else tokenize_whole(serving, body)
        )
        spec = await call.until_prompt_is_needed()
        result = await call.finish([_placeholder_prompt()])
        if spec is None and not serving.online_renderer.use_harmony:
            raise StepAside("token_ids")  # In `kv_transfer_params`.
        if spec is None:
            spec = PromptSpec(
                [chat, result[0]], ChatParams(), token_limits(serving, chat, body), {}
            )
        return ValidatedSettings(serving, body, chat or body, spec, reusable=True)


class ValidatedSettings:
    def __init__(
        self, serving: ServingRender, body: Any, request: Any, spec: PromptSpec, reusable: bool
    ) -> None:
        self._serving, self._request = serving, request
        self.request_model, self.reusable = body, reusable
        self.spec = spec
        """For Harmony, `spec.inputs` is the request and, for a chat, whether to show its tools."""
        self.opening: list[Message] = []
        """The messages that the settings put before the conversation."""
        self.found_tools: list[Message] = []
        """What each `tool_search_output` item becomes. That depends on the other tools."""
        self.weight = 0
        """The bytes that the spec holds, for whoever keeps it."""
        self.tool_count = len(request.tools or ())
        self.vllm_reply: Any = None
        """vLLM's reply for the placeholder prompt, once it is needed."""
        self._reply_json: Json = {}
        self._least_valid_max_tokens = inf
        self._reasoning_parser: Any = None

    def call_for(self, asked: RenderRequest, messages: list[Message]) -> "ValidatedCall":
        return ValidatedCall(self, asked, messages)

    def finish(self, asked: RenderRequest, engine_input: Json, messages: list[Message]) -> Rendered:
        ids = direct_reply.token_ids_of(engine_input)
        if asked.only_tokens:
            return Rendered(pack(ids), None, None)
        with blaming_the_request():  # Only here does vLLM refuse a Harmony chat for its length.
            max_tokens = direct_reply.max_tokens(self._serving, self._request, len(ids))
        # vLLM's checks of the sampling settings can find `max_tokens` only too small.
        if asked.want_generation or max_tokens < self._least_valid_max_tokens:
            sampling = self._sampling_for(max_tokens, asked.want_generation)
            self._least_valid_max_tokens = min(max_tokens, self._least_valid_max_tokens)
        features = direct_reply.features(self._serving, engine_input, self._request.mm_payload)
        result = Rendered(pack(ids), features, None)
        if asked.want_generation:
            result.generation = self._generation(asked, sampling, engine_input, messages)
        return result

    def _sampling_for(self, max_tokens: int, needs_reply: bool) -> Any:
        serving, request = self._serving, self._request
        sampling = request.to_sampling_params(max_tokens, serving.default_sampling_params)
        # Building the reply is also what checks `extra_args`.
        if self.vllm_reply is None and (needs_reply or sampling.extra_args):
            prompt = _placeholder_prompt()
            self.vllm_reply = direct_reply.reply_without_tokens(
                serving, request, "", prompt, sampling
            )
        direct_reply.hoist_transfer_params(sampling)
        return sampling

    def _generation(
        self, asked: RenderRequest, sampling: Any, engine_input: Json, messages: list[Message]
    ) -> Json:
        self._reply_json = self._reply_json or settings_as_json(self.vllm_reply)
        with_sampling = self.vllm_reply.model_copy(update={"sampling_params": sampling})
        settings = self._reply_json | with_sampling.model_dump(include={"sampling_params"})
        settings["token_offsets"] = engine_input.get("prompt_token_offsets")
        if isinstance(self._request, ResponsesRequest):
            return settings | {"request_id": self._own_id()}
        settings["request_id"] = f"chatcmpl-{asked.request_id or self._own_id()}"
        if self.vllm_reply.reasoning_parser_kwargs and self._reasoning_parser is None:
            self._reasoning_parser = direct_reply.reasoning_parser(
                self._serving, self._request, self.vllm_reply.reasoning_parser_kwargs
            )
        settings["reasoning_ended"] = self._request.resolve_reasoning_ended(
            self._reasoning_parser, engine_input["prompt_token_ids"]
        )
        calls = count_chat_history_tool_calls([message.value for message in messages])
        settings["parse_context"] = settings["parse_context"] | {"history_tool_call_cnt": calls}
        return settings

    def _own_id(self) -> str:
        if "request_id" in self._request.model_fields_set:
            return self._request.request_id
        return type(self._request).model_fields["request_id"].default_factory()


class ValidatedCall(msgspec.Struct):
    """Takes the place of a `PausedCall`, for a request whose settings are validated already."""

    validated: ValidatedSettings
    asked: RenderRequest
    messages: list[Message]

    async def until_prompt_is_needed(self) -> PromptSpec:
        return self.validated.spec

    async def finish(self, engine_inputs: list[Json]) -> list[Rendered]:
        return [self.validated.finish(self.asked, engine_inputs[0], self.messages)]


def _placeholder_prompt() -> Json:
    return tokens_input([0])
