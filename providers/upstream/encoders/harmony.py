"""`OnlineRenderer`'s two ways to a Harmony prompt, for chats and for Responses, in steps.

Each `PromptSpec` here is that of a `ValidatedSettings`.
"""

import copy
from collections.abc import Callable
from math import inf
from typing import Any

from cachetools import LRUCache
from openai.types.responses import ResponseFunctionToolCall
from openai_harmony import TextContent  # type: ignore[import-untyped]
from vllm.entrypoints.openai.parser import harmony_utils
from vllm.entrypoints.openai.responses.harmony import response_input_to_harmony
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.renderers.online_renderer import OnlineRenderer

from ....core.fast_paths import StepAside
from ....core.packed_ids import pack
from ..calls.paused_call import PromptSpec
from ..conversations.messages import Message
from ..copies import rebound
from ..stock.endless import endless_config
from ..stock.refusals import refusing_on_panic, unless_refused

FOLLOWS = {
    "template/harmony": [
        "vllm.renderers.online_renderer:OnlineRenderer._make_request_with_harmony",
        "vllm.renderers.online_renderer:OnlineRenderer._render_responses_with_harmony",
        "vllm.renderers.online_renderer:OnlineRenderer.render_responses_harmony_messages",
        "vllm.entrypoints.openai.parser.harmony_utils:parse_chat_inputs_to_harmony_messages",
        "vllm.entrypoints.openai.parser.harmony_utils:auto_drop_analysis_messages",
        "vllm.entrypoints.openai.parser.harmony_utils:extract_instructions_from_messages",
        "vllm.entrypoints.openai.parser.harmony_utils:render_for_completion",
        "vllm.entrypoints.openai.parser.harmony_utils:_use_legacy_tool_call_headers",
        "vllm.entrypoints.openai.responses.harmony:response_input_to_harmony",
    ],
}

_MOST_FRAMES, _LONGEST_FRAME_BYTES = 2000, 200


class HarmonyCalls:
    def __init__(self, online: OnlineRenderer) -> None:
        # Both give the Harmony messages without encoding them.
        self._online, self._context = copy.copy(online), online.model_config.max_model_len
        self._online.model_config = endless_config(online.model_config)  # Tokens are counted later.
        self._online.adjust_harmony_request = lambda _: None  # It has been called already.
        self._online.render_responses_harmony_messages = lambda *_, **__: None
        self._for_chat = rebound(
            OnlineRenderer._make_request_with_harmony, render_for_completion=lambda _: []
        )
        self._next_turn_length = 0
        self._frames = LRUCache[tuple[Any, ...], bytes](_MOST_FRAMES)

    def whole(self, spec: PromptSpec, messages: list[Any]) -> list[int]:
        with refusing_on_panic():
            return harmony_utils.render_for_completion(self._harmony_messages(spec, messages))

    def next_turn(self) -> bytes:
        """What ends every prompt. Call this before `encode`."""
        ids = harmony_utils.render_for_completion([])
        self._next_turn_length = len(ids)
        return pack(ids)

    def encode(self, messages: list[Any]) -> bytes:
        with refusing_on_panic():
            return pack(harmony_utils.render_for_completion(messages)[: -self._next_turn_length])

    def encode_one(
        self, message: Any, cache_salt: str | None, encode_text: Callable[[str], bytes]
    ) -> bytes:
        """Harmony takes a millisecond for a message's few marks, so those are remembered."""
        if not all(type(part) is TextContent and _is_text(part.text) for part in message.content):
            return self.encode([message])
        author = message.author
        key = cache_salt, author.role, author.name, message.channel, message.recipient
        if (frame := self._frames.get((*key, message.content_type))) is None:
            frame = self.encode([message.model_copy(update={"content": [TextContent(text="")]})])
            if len(frame) < _LONGEST_FRAME_BYTES:
                self._frames[*key, message.content_type] = frame
        texts = [encode_text(part.text) for part in message.content]
        return b"".join([frame[:-4], *texts, frame[-4:]])

    @staticmethod
    def encode_text(text: str) -> bytes:
        with refusing_on_panic():
            return pack(harmony_utils.get_encoding().encode(text, disallowed_special=()))

    def context(self, spec: PromptSpec) -> float:
        """Endless for a request that vLLM lets pass it."""
        own_limit = spec.tokenize_params.max_total_tokens
        asker = spec.tokenize_params if own_limit else spec.inputs[0]
        return inf if asker.truncate_prompt_tokens is not None else own_limit or self._context

    @staticmethod
    def opening(spec: PromptSpec, messages: list[Message]) -> tuple[list[Message], list[Message]]:
        """The message that goes into the preamble, if one does, and the others."""
        request, first = spec.inputs[0], messages[0].value
        if isinstance(request, ResponsesRequest) and request.previous_input_messages:
            raise StepAside("request")
        role = first.get("role") if type(first) is dict else vars(first).get("role")
        has_own = isinstance(request, ResponsesRequest) and request.instructions is not None
        count = int(role in ("system", "developer") and not has_own)
        return messages[:count], messages[count:]

    def preamble(self, spec: PromptSpec, opening: list[Message]) -> list[Any]:
        return self._harmony_messages(spec, [message.fresh() for message in opening])

    @staticmethod
    def instructions_in(preamble: list[Any]) -> list[str]:
        parts = [vars(part) for message in preamble for part in message.content]
        return [part.get("instructions") or part.get("model_identity") or "" for part in parts]

    @staticmethod
    def describe(messages: list[Any]) -> str:
        return "".join([message.to_json() for message in messages])

    @staticmethod
    def calls_answered(spec: PromptSpec, messages: list[Message]) -> list[Any]:
        """For each message, all that `convert` needs to know of the call that it answers."""
        if isinstance(spec.inputs[0], ResponsesRequest):
            earlier: dict[str, Message] = {}
            answered = []
            for message in messages:
                fields = message.value if type(message.value) is dict else vars(message.value)
                answered.append(earlier.get(fields.get("call_id", "")))
                if isinstance(message.value, ResponseFunctionToolCall):
                    earlier[message.value.call_id] = message
            return answered
        names = {
            call.get("id"): call.get("function", {}).get("name")
            for message in messages
            for call in message.value.get("tool_calls", ())
        }
        return [names.get(message.value.get("tool_call_id", ""), "") for message in messages]

    @staticmethod
    def convert(spec: PromptSpec, message: Message, answered: Any) -> list[Any]:
        if isinstance(spec.inputs[0], ResponsesRequest):
            one = response_input_to_harmony(message.fresh(), [answered.value] if answered else [])
            made = [] if one is None else [one]
        else:
            names = {message.value.get("tool_call_id", ""): answered}
            made = harmony_utils.parse_chat_input_to_harmony_message(message.fresh(), names)
        if any(one.author.role == "system" for one in made):
            raise StepAside("request")  # How that is written depends on the tools.
        return made

    @staticmethod
    def channel_of(message: Any) -> tuple[bool, bool]:
        """Whether it is reasoning, and whether it is an assistant's final answer."""
        is_assistants = message.author.role == "assistant"
        return message.channel == "analysis", is_assistants and message.channel == "final"

    def _harmony_messages(self, spec: PromptSpec, messages: list[Any]) -> list[Any]:
        request = spec.inputs[0]
        if not isinstance(request, ResponsesRequest):
            chat = request.model_copy(update={"messages": messages})
            return self._for_chat(self._online, chat, spec.inputs[1])[0]
        result = self._online._render_responses_with_harmony(
            request.model_copy(update={"input": messages}),
            previous_messages=None,
            previous_response_outputs=None,
            tool_server=None,
        )
        return unless_refused(result).messages


def _is_text(text: str) -> bool:
    """Harmony refuses a message with half a surrogate pair, but mends the same text on its own."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
