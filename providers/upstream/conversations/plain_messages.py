"""What vLLM makes of the commonest chat messages: some text, and perhaps calls of functions.

vLLM tries each of seven message types and builds a media parser, for every message. That would
double the cost of a conversation that a worker has not seen.
"""

from typing import Any

from vllm.renderers.chat_utils.chat_message import _postprocess_messages

from ....core.requests import Json

FOLLOWS = {
    "history": [
        "vllm.renderers.chat_utils.chat_message:parse_chat_message_content",
        "vllm.renderers.chat_utils.chat_message:parse_chat_message_content_parts",
        "vllm.renderers.chat_utils.chat_message:parse_chat_message_content_part",
        "vllm.renderers.chat_utils.chat_message:parse_chat_message_content_mm_part",
        "vllm.renderers.chat_utils.chat_message:_strip_claude_code_billing_header",
        "vllm.renderers.chat_utils.types:CustomChatCompletionMessageParam",
    ],
}

_TEXT_KEYS = {"role", "content", "name"}
_KEYS = {
    "system": _TEXT_KEYS,
    "user": _TEXT_KEYS,
    "tool": _TEXT_KEYS | {"tool_call_id"},
    "assistant": _TEXT_KEYS | {"tool_calls"},
}
_CALL_KEYS, _FUNCTION_KEYS = {"id", "type", "function"}, {"name", "arguments"}
_DROPPED_LINE = "x-anthropic-billing-header"


def is_plain(message: Any) -> bool:
    """Holds alike for a message as it was sent and as it was validated."""
    if type(message) is not dict or type(role := message.get("role")) is not str:
        return False
    if role not in _KEYS or not message.keys() <= _KEYS[role]:
        return False
    if type(message.get("name", "")) is not str:
        return False
    content = message.get("content")
    if "tool_calls" in message:
        calls = message["tool_calls"]
        if not (type(calls) is list and calls and all(map(_is_plain_call, calls))):
            return False
        if content is None:
            return True
    if role == "tool" and type(message.get("tool_call_id")) is not str:
        return False
    return type(content) is str and content != "" and not content.startswith(_DROPPED_LINE)


def as_validated(message: Json) -> Json:
    """pydantic puts a call's keys into its own order, which a template may show."""
    if "tool_calls" in message:
        message["tool_calls"] = [
            {
                "id": call["id"],
                "function": {key: call["function"][key] for key in ("arguments", "name")},
                "type": "function",
            }
            for call in message["tool_calls"]
        ]
    return message


def plain_turn(message: Json, content_format: str) -> Json:
    role, content = message["role"], message.get("content")
    if content_format == "openai" and role != "tool":
        content = [{"type": "text", "text": content}] if content else []
    turn = {"role": role, "content": "" if content is None else content}
    if "tool_calls" in message:
        turn["tool_calls"] = list(message["tool_calls"])
        _postprocess_messages([turn])
    for key in ("tool_call_id", "name"):
        if key in message:
            turn[key] = message[key]
    return turn


def _is_plain_call(call: Any) -> bool:
    if not (type(call) is dict and call.keys() == _CALL_KEYS and call["type"] == "function"):
        return False
    function = call["function"]
    return (
        type(function) is dict
        and function.keys() == _FUNCTION_KEYS
        and type(call["id"]) is type(function["name"]) is type(function["arguments"]) is str
    )
