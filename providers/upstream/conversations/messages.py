"""How vLLM validates each API's messages and turns them into a chat's, a few at a time."""

from collections.abc import Iterator
from itertools import compress, count, pairwise
from operator import attrgetter
from sys import getsizeof
from types import SimpleNamespace
from typing import Any

from pydantic import TypeAdapter
from vllm.entrypoints.anthropic.protocol import AnthropicMessage, AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses import utils as responses
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.utils.mistral import is_mistral_tokenizer, mt

from ....core.fast_paths import StepAside
from ....core.requests import Json
from ....core.weigh import weigh
from ..stock.serving import VALIDATORS, validator_for
from ..stock.validators import failing_fast
from .plain_anthropic import plain_chat_messages, plain_system_text
from .plain_messages import as_validated, has_plain_parts, is_plain
from .plain_responses import is_clients_message, is_plain_output, plain_item

# Each of these changes the request's tools.
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_TOOL_ITEMS = ("tool_search_call", "tool_search_output", "additional_tools")
_PLAIN_BYTES = 400
_ends_group, _value_of = attrgetter("ends_group"), attrgetter("value")
_is_plain, _weight_of = attrgetter("is_plain"), attrgetter("weight")
_CHAT_MESSAGES: Any = ChatCompletionRequest.model_fields["messages"].annotation
_validate_chat = failing_fast(
    TypeAdapter(_CHAT_MESSAGES, config=ChatCompletionRequest.model_config).validator
)
_validate_anthropic = failing_fast(TypeAdapter(list[AnthropicMessage]).validator)


class Message:
    """A validated message or item. The same object comes back with each request that repeats it."""

    __slots__ = ("_lazy_keys", "as_chat", "ends_group", "is_plain", "value", "weight")
    as_chat: "list[Message]"
    """The chat messages that an Anthropic message becomes."""

    def __init__(self, value: Any, plain: bool = False) -> None:
        """Says `plain` if that is known already."""
        self.value, self._lazy_keys = value, []
        self.ends_group = True
        """Whether the next item can be converted without this one."""
        if value is None:  # Nothing is kept but `as_chat`.
            self.weight = 0
            return
        self.is_plain = plain or is_plain(value)
        if self.is_plain:
            calls = value.get("tool_calls")
            self.weight = _PLAIN_BYTES + getsizeof(value.get("content"))
            self.weight += sum(map(_weight_of_call, calls)) if calls else 0
            return
        # pydantic leaves some lists as iterators, which validate as they are read, and once.
        for key, field in value.items() if type(value) is dict else ():
            if type(field) is not str and isinstance(field, Iterator):
                value[key] = list(field)
                self._lazy_keys.append(key)
        self.weight = weigh(value)

    def fresh(self) -> Any:
        """As vLLM would hand it on, with new iterators."""
        if not self._lazy_keys:
            return self.value
        return self.value | {key: iter(self.value[key]) for key in self._lazy_keys}


def _weight_of_call(call: Json) -> int:
    return _PLAIN_BYTES + sum(map(getsizeof, (call["id"], *call["function"].values())))


class Form:
    """A chat's."""

    list_key = "messages"
    system_key: str | None = None
    """If there is one, each item has its `as_chat`."""

    def __init__(self, stock: ServingRender) -> None:
        self._harmony = stock.online_renderer.use_harmony
        self._mistral = is_mistral_tokenizer(stock.online_renderer.renderer.tokenizer)
        self._changes_plain_messages = self._mistral or self._harmony

    def validate(self, items: list[Json]) -> list[Message]:
        return self._chat_messages(items)

    def check_last(self, item: Message) -> None:
        """Raises `StepAside` if the last item changes the request's settings."""

    def system_text(self, given: object, items: list[Message]) -> str:
        """From the value of `system_key`."""
        return ""

    def system_message(self, text: str) -> list[Message]:
        return self._chat_messages([{"role": "system", "content": text}])

    def _chat_messages(self, messages: list[Json]) -> list[Message]:
        if self._changes_plain_messages:
            return self._validated_by_vllm(messages)
        return list(map(self._chat_message, messages))

    def _chat_message(self, message: Json) -> Message:
        if is_plain(message):
            return Message(as_validated(message), True)
        if has_plain_parts(message):
            return Message(message)
        return self._validated_by_vllm([message])[0]

    def _validated_by_vllm(self, messages: list[Json]) -> list[Message]:
        """Runs only those validators that touch messages: the others take five times as long."""
        ChatCompletionRequest._normalize_messages_before({"messages": messages})
        request = SimpleNamespace(messages=_validate_chat(messages))
        ChatCompletionRequest._materialize_tool_calls_after(request)
        if self._mistral or self._harmony:
            mt.maybe_serialize_tool_calls(request)
        if self._mistral:
            mt.truncate_tool_call_ids(request)
        return list(map(Message, request.messages))


class _ToTokenize(Form):
    """A chat's on `/tokenize`, whose request model lacks the chat's own validators."""

    def _validated_by_vllm(self, messages: list[Json]) -> list[Message]:
        request = validator_for("chat", True)({"messages": messages})
        if self._harmony:
            mt.maybe_serialize_tool_calls(request := request.to_chat_completion_request())
        return list(map(Message, request.messages))


class _Anthropic(Form):
    system_key = "system"

    def __init__(self, stock: ServingRender) -> None:
        super().__init__(stock)
        self._merge = {"merge_inline_system": stock._merge_inline_system}

    def validate(self, items: list[Json]) -> list[Message]:
        return list(map(self._validated, items))

    def _validated(self, item: Json) -> Message:
        if not self._changes_plain_messages and (made := plain_chat_messages(item)):
            return _made_into([Message(one, True) for one in made])
        return self._converted(_validate_anthropic([item])[0])

    def _converted(self, message: AnthropicMessage) -> Message:
        """One such message never depends on another, so only what it becomes is kept."""
        blocks = () if isinstance(message.content, str) else message.content
        if any(block.type in _TOOL_CHANGES for block in blocks):
            raise StepAside("tool_changes")
        if any(block.type == "tool_use" and not block.id for block in blocks):
            raise StepAside("request")  # vLLM makes an ID of the time.
        made: list[Json] = []
        AnthropicServingMessages._convert_messages([message], made, **self._merge)
        is_merged = message.role == "system" and self._merge["merge_inline_system"]
        return _made_into(self._chat_messages(made), message if is_merged else None)

    def system_text(self, given: object, items: list[Message]) -> str:
        inline = list(filter(None, map(_value_of, items)))
        if not inline and (text := plain_system_text(given)) is not None:
            return text
        request = AnthropicMessagesRequest(model="a", max_tokens=1, system=given, messages=inline)
        made: list[Json] = []
        AnthropicServingMessages._convert_system_message(request, made, **self._merge)
        return made[0]["content"] if made else ""


def _made_into(as_chat: list[Message], value: AnthropicMessage | None = None) -> Message:
    item = Message(value)
    item.as_chat, item.is_plain = as_chat, all(map(_is_plain, as_chat))
    item.weight += sum(map(_weight_of, as_chat))
    return item


class ResponsesForm(Form):
    list_key = "input"

    def __init__(self, stock: ServingRender) -> None:
        super().__init__(stock)
        self.converts = not self._harmony  # Which reads the items themselves.

    def validate(self, items: list[Json]) -> list[Message]:
        if any(item.get("type") in _TOOL_ITEMS for item in items):
            raise StepAside("tool_changes")
        return list(map(self._validated, items))

    def _validated(self, item: Json) -> Message:
        if self.converts and (plain := plain_item(item)):
            message = Message(None)
            (message.value, message.weight), message.is_plain = plain, True
        else:
            message = Message(_validated_item(item))
        # An assistant's neighbouring items merge.
        message.ends_group = item.get("type") in _OUTPUTS or is_clients_message(item)
        return message

    def check_last(self, item: Message) -> None:
        if responses.should_continue_final_message([item.value]):
            raise StepAside("request")

    def groups(self, items: list[Message]) -> list[tuple[Message, ...]]:
        """Runs of items that can be converted without their neighbours."""
        ends = [0, *compress(count(1), map(_ends_group, items[:-1])), len(items)]
        return [tuple(items[start:end]) for start, end in pairwise(ends)]

    def convert(self, group: tuple[Message, ...]) -> list[Message]:
        made = responses.construct_chat_messages_with_tool_call([item.fresh() for item in group])
        return list(map(Message, made))


_OUTPUTS = ("function_call_output", "custom_tool_call_output")


def _validated_item(item: Json) -> Any:
    """vLLM first builds the models of some items itself.

    pydantic would hold each of them against forty types, and then keep it, as it would an output.
    """
    (parsed,) = ResponsesRequest.input_item_parsing({"input": [item]})["input"]
    if type(parsed) is not dict or is_plain_output(parsed):
        return parsed
    return VALIDATORS["responses"]({"input": [item]}).input[0]


def forms_for(stock: ServingRender) -> dict[str, Form]:
    """By `RenderRequest.form`."""
    return {
        "chat": Form(stock),
        "tokenize": _ToTokenize(stock),
        "messages": _Anthropic(stock),
        "responses": ResponsesForm(stock),
    }
