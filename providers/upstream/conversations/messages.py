"""How vLLM validates each API's messages and turns them into a chat's, a few at a time."""

from collections.abc import Iterator
from itertools import compress, count, pairwise
from operator import attrgetter, not_
from sys import getsizeof
from typing import Any

from pydantic import TypeAdapter
from vllm.entrypoints.anthropic.protocol import AnthropicMessage, AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.responses import utils as responses
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.utils.mistral import is_mistral_tokenizer, mt

from ....core.fast_paths import StepAside
from ....core.requests import Json
from ....core.weigh import weigh
from ..stock.serving import validator_for
from ..stock.validators import failing_fast
from ..version import at_least
from .plain_messages import as_validated, is_plain

FOLLOWS = {
    "history": [
        "vllm.entrypoints.anthropic.serving:AnthropicServingMessages.to_chat_completion_request",
        "vllm.entrypoints.anthropic.serving:AnthropicServingMessages._convert_system_message",
        "vllm.entrypoints.anthropic.serving:AnthropicServingMessages._convert_messages",
        "vllm.entrypoints.anthropic.serving:AnthropicServingMessages._convert_message_content",
        "vllm.entrypoints.anthropic.serving:AnthropicServingMessages._convert_block",
        "vllm.entrypoints.anthropic.serving:AnthropicServingMessages._convert_user_tool_result",
        "vllm.entrypoints.anthropic.serving:AnthropicServingMessages._build_base_request",
        "vllm.entrypoints.anthropic.serving:AnthropicServingMessages._resolve_tools",
        "vllm.entrypoints.openai.responses.protocol:_hoist_additional_tools_items",
        "vllm.entrypoints.openai.responses.utils:construct_input_messages",
        "vllm.entrypoints.openai.responses.utils:construct_chat_messages_with_tool_call",
        "vllm.entrypoints.openai.responses.utils:_construct_message_from_response_item",
        "vllm.entrypoints.openai.responses.utils:has_tool_search_output",
        "vllm.entrypoints.openai.responses.utils:should_continue_final_message",
        "vllm.tokenizers.mistral:maybe_serialize_tool_calls",
        "vllm.tokenizers.mistral:truncate_tool_call_ids",
        "vllm.tokenizers.mistral:validate_request_params",
    ],
}

# Each of these changes the request's tools.
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_ADDED_TOOLS, _FOUND_TOOLS = "additional_tools", "tool_search_output"
_TOOL_ITEMS = ("tool_search_call", _FOUND_TOOLS, _ADDED_TOOLS)
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_PLAIN_BYTES = 400
_validate_anthropic = failing_fast(TypeAdapter(list[AnthropicMessage]).validator)
_validate_responses = failing_fast(ResponsesRequest.__pydantic_validator__, narrows=True)


class Message:
    """A validated message or item. The same object comes back with each request that repeats it."""

    __slots__ = (
        "_lazy_keys",
        "as_chat",
        "changes_tools",
        "ends_group",
        "is_plain",
        "value",
        "weight",
    )
    as_chat: "list[Message]"
    """The chat messages that an Anthropic message becomes."""

    def __init__(self, value: Any, plain: bool = False) -> None:
        """Set `plain` if `is_plain(value)` is known to hold."""
        self.value, self._lazy_keys = value, []
        self.ends_group = True
        """Whether the next item can be converted without this one."""
        self.changes_tools = False
        """Whether it is to be validated with the request's settings."""
        if value is None:  # Nothing is kept but `as_chat`.
            self.is_plain, self.weight = True, 0
            return
        self.is_plain = plain or is_plain(value)
        if self.is_plain:
            calls = value.get("tool_calls")
            self.weight = _PLAIN_BYTES + sum(map(getsizeof, value.values()))
            self.weight += sum(map(_weight_of_call, calls)) if calls else 0
            return
        # pydantic leaves some lists as iterators that can be read only once. Keep them as lists.
        for key, field in value.items() if type(value) is dict else ():
            if type(field) is not str and isinstance(field, Iterator):
                value[key] = list(field)
                self._lazy_keys.append(key)
        self.weight = weigh(value)

    def fresh(self) -> Any:
        """The message as vLLM would hand it on, with new iterators."""
        if not self._lazy_keys:
            return self.value
        return self.value | {key: iter(self.value[key]) for key in self._lazy_keys}


def _weight_of_call(call: Json) -> int:
    return _PLAIN_BYTES + sum(map(getsizeof, (call["id"], *call["function"].values())))


class ChatSchema:
    """Validates the messages of a chat request. Subclasses do so for the other APIs."""

    list_key = "messages"
    system_key: str | None = None
    """The body's field for the system prompt. Only Anthropic's API has one."""

    def __init__(self, stock: ServingRender, only_tokens: bool = False) -> None:
        """`only_tokens` is for `/tokenize`, whose request model has fewer validators."""
        self._only_tokens = only_tokens
        self._harmony = stock.online_renderer.use_harmony
        self._mistral = is_mistral_tokenizer(stock.online_renderer.renderer.tokenizer)

    def validate(self, items: list[Json]) -> list[Message]:
        return self._chat_messages(items)

    def after_settings(self, items: list[Message], found_tools: list[Message]) -> list[Message]:
        """The items, once those that change the tools have been validated with the settings.

        `found_tools` is as in `ValidatedSettings`. Raises `StepAside` if the last item changes the
        settings too.
        """
        return items

    def system_text(self, given: object, items: list[Message]) -> str:
        """The system prompt, from the value of `system_key` and any system messages."""
        return ""

    def system_message(self, text: str) -> list[Message]:
        return self._chat_messages([{"role": "system", "content": text}])

    def _chat_messages(self, messages: list[Json]) -> list[Message]:
        changes_plain_ones = self._harmony or self._mistral
        plain = [not changes_plain_ones and is_plain(one) for one in messages]
        others = iter(self._validated_by_vllm([*compress(messages, map(not_, plain))]))
        return [
            Message(as_validated(message), True) if is_one else Message(next(others))
            for message, is_one in zip(messages, plain, strict=True)
        ]

    def _validated_by_vllm(self, messages: list[Json]) -> list[Any]:
        if not messages:
            return []
        request = validator_for("chat", self._only_tokens)({"messages": messages})
        if self._only_tokens and self._harmony:
            request = request.to_chat_completion_request()
        if self._harmony or (self._mistral and not self._only_tokens):
            mt.maybe_serialize_tool_calls(request)
        if self._mistral and not self._only_tokens:
            mt.truncate_tool_call_ids(request)
        return request.messages


class _AnthropicSchema(ChatSchema):
    system_key = "system"

    def __init__(self, stock: ServingRender) -> None:
        super().__init__(stock)
        self._merge = {"merge_inline_system": stock._merge_inline_system}

    def validate(self, items: list[Json]) -> list[Message]:
        return list(map(self._converted, _validate_anthropic(items)))

    def _converted(self, message: AnthropicMessage) -> Message:
        """A message's conversion never depends on another message, so only its result is kept."""
        blocks = () if isinstance(message.content, str) else message.content
        if any(block.type == "tool_use" and not block.id for block in blocks):
            raise StepAside("request")  # vLLM would make the call's ID from the clock.
        made: list[Json] = []
        AnthropicServingMessages._convert_messages([message], made, **self._merge)
        is_merged = message.role == "system" and self._merge["merge_inline_system"]
        item, as_chat = Message(message if is_merged else None), self._chat_messages(made)
        item.as_chat, item.is_plain = as_chat, all(one.is_plain for one in as_chat)
        item.weight += sum(one.weight for one in as_chat)
        item.changes_tools = any(block.type in _TOOL_CHANGES for block in blocks)
        return item

    def system_text(self, given: object, items: list[Message]) -> str:
        inline = [item.value for item in items if item.value]
        request = AnthropicMessagesRequest(model="a", max_tokens=1, system=given, messages=inline)
        made: list[Json] = []
        AnthropicServingMessages._convert_system_message(request, made, **self._merge)
        return made[0]["content"] if made else ""


class ResponsesSchema(ChatSchema):
    list_key = "input"

    def __init__(self, stock: ServingRender) -> None:
        super().__init__(stock)
        self.converts = not self._harmony  # Harmony reads the items themselves.

    def validate(self, items: list[Json]) -> list[Message]:
        kinds = [item.get("type") for item in items]
        for item, kind in zip(items, kinds, strict=True):
            if kind in _TOOL_ITEMS and not self._stands_alone(item):
                raise StepAside("tool_changes")
        others = [item for item in items if item.get("type") not in (_ADDED_TOOLS, _FOUND_TOOLS)]
        ends = [item.get("type") in _OUTPUTS or _is_clients_message(item) for item in others]
        validated = _validate_responses({"input": others}).input if others else ()
        messages = list(map(Message, validated))
        for message, ends_group in zip(messages, ends, strict=True):
            message.ends_group = ends_group  # An assistant's neighbouring items merge.
        for index, kind in enumerate(kinds):
            if kind in (_ADDED_TOOLS, _FOUND_TOOLS):
                # The settings validate the item, so its placeholder's value is only its type.
                messages.insert(index, placeholder := Message(kind))
                placeholder.changes_tools = True
        return messages

    def _stands_alone(self, tool_item: Json) -> bool:
        """vLLM pairs a search that has no `call_id` with another item."""
        is_added = tool_item["type"] == _ADDED_TOOLS
        return at_least(0, 35) and (is_added or (self.converts and bool(tool_item.get("call_id"))))

    def after_settings(self, items: list[Message], found_tools: list[Message]) -> list[Message]:
        if any(map(attrgetter("changes_tools"), items)):
            found = iter(found_tools)
            items = [one for one in items if not one.changes_tools or one.value == _FOUND_TOOLS]
            items = [next(found) if one.changes_tools else one for one in items]
        if not items or responses.should_continue_final_message([items[-1].value]):
            raise StepAside("request")
        return items

    def groups(self, items: list[Message]) -> list[tuple[Message, ...]]:
        """Runs of items that can be converted without their neighbours."""
        ends = [0, *compress(count(1), map(attrgetter("ends_group"), items[:-1])), len(items)]
        return [tuple(items[start:end]) for start, end in pairwise(ends)]

    def convert(self, group: tuple[Message, ...]) -> list[Message]:
        made = responses.construct_chat_messages_with_tool_call([item.fresh() for item in group])
        return list(map(Message, made))


def _is_clients_message(item: Json) -> bool:
    is_message = item.get("type", "message") == "message"
    return is_message and item.get("role") in ("user", "system", "developer")


def message_schemas(stock: ServingRender) -> dict[str, ChatSchema]:
    """By `RenderRequest.message_schema`."""
    return {
        "chat": ChatSchema(stock),
        "tokenize": ChatSchema(stock, only_tokens=True),
        "messages": _AnthropicSchema(stock),
        "responses": ResponsesSchema(stock),
    }
