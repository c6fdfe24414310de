"""The chat messages that vLLM makes of the commonest Anthropic ones, without its pydantic models.

Each function returns None for anything unusual, which vLLM then validates and converts itself.
"""

import json
from typing import Any

from ....core.requests import Json
from .plain_messages import DROPPED_LINE

_MESSAGE_KEYS = {"role", "content"}
_TEXT_KEYS = {"type", "text", "cache_control"}
_RESULT_KEYS = {"type", "tool_use_id", "content", "is_error", "cache_control"}
_CALL_KEYS = {"type", "id", "name", "input", "cache_control"}


def plain_chat_messages(message: Json) -> list[Json] | None:
    """They are `is_plain`, and as pydantic would leave them."""
    if message.keys() != _MESSAGE_KEYS:
        return None
    role, blocks = message["role"], message["content"]
    if role != "user" and role != "assistant":
        return None
    if type(blocks) is str:
        return [message] if _is_kept(blocks) else None
    if type(blocks) is not list or not blocks:
        return None
    made, calls, own = list[Json](), list[Json](), {"role": role}
    for block in blocks:
        kind = block.get("type") if type(block) is dict else None
        if kind == "tool_result" and role == "user" and (result := _tool_message(block)):
            made.append(result)
        elif kind == "tool_use" and role == "assistant" and (call := _call(block)):
            calls.append(call)
        elif "content" not in own and _is_kept(text := _text_of(block)):
            own["content"] = text
        else:
            return None
    if calls:
        own["tool_calls"] = calls
    return [*made, own] if len(own) > 1 else made


def plain_system_text(given: object) -> str | None:
    if given is None or type(given) is str:
        return given or ""
    if type(given) is not list or None in (texts := list(map(_text_of, given))):
        return None
    return "".join([text for text in texts if text and not text.startswith(DROPPED_LINE)])


def _text_of(block: Any) -> str | None:
    if type(block) is dict and block.get("type") == "text" and block.keys() <= _TEXT_KEYS:
        return text if type(text := block.get("text")) is str else None
    return None


def _is_kept(text: object) -> bool:
    return type(text) is str and text != "" and not text.startswith(DROPPED_LINE)


def _tool_message(block: Json) -> Json | None:
    call_id, content = block.get("tool_use_id"), block.get("content")
    if type(content) is list and len(content) == 1:
        content = _text_of(content[0])
    is_sound = block.keys() <= _RESULT_KEYS and type(block.get("is_error", False)) is bool
    if is_sound and type(call_id) is str and _is_kept(content):
        return {"role": "tool", "tool_call_id": call_id, "content": content}
    return None


def _call(block: Json) -> Json | None:
    call_id, name, arguments = block.get("id"), block.get("name"), block.get("input")
    is_named = call_id and type(call_id) is type(name) is str
    if not (is_named and type(arguments) is dict and block.keys() <= _CALL_KEYS):
        return None
    function = {"arguments": json.dumps(arguments), "name": name}
    return {"id": call_id, "function": function, "type": "function"}
