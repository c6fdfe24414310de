"""The commonest Responses items, in the cheapest forms that vLLM converts to the same messages.

Its own way gives each a random ID and several pydantic models, which a chat has no use for.
"""

from sys import getsizeof
from typing import Any

from openai.types.responses import ResponseFunctionToolCall

from ....core.requests import Json

_ITEM_BYTES, _MODEL_BYTES = 400, 900
_MESSAGE_KEYS = {"type", "role", "content", "id", "status"}
_CLIENTS_KEYS = {"type", "role", "content"}
_TEXT_KEYS = {"type", "text", "annotations", "logprobs"}
_CALL_FIELDS = ("call_id", "name", "arguments")
_CALL_KEYS = {"type", "id", "status", *_CALL_FIELDS}


def plain_item(item: Json) -> tuple[Any, int] | None:
    """With the bytes that it holds. None for anything unusual, which vLLM then validates itself."""
    if type(item.get("id", "")) is not str or item.get("status", "completed") != "completed":
        return None
    kind = item.get("type")
    if kind == "function_call" and item.keys() <= _CALL_KEYS:
        call: dict[str, Any] = {key: item.get(key) for key in _CALL_FIELDS}
        if all(type(field) is str for field in call.values()):
            weight = _ITEM_BYTES + _MODEL_BYTES + sum(map(getsizeof, call.values()))
            return ResponseFunctionToolCall(type=kind, **call), weight
    elif kind == "message" and (text := _assistants_text(item)) is not None:
        return {"role": "assistant", "content": text}, _ITEM_BYTES + getsizeof(text)
    elif is_clients_message(item) and item.keys() <= _CLIENTS_KEYS:
        return _plain_clients_message(item)
    elif is_plain_output(item) and type(item["output"]) is str:
        return item, _ITEM_BYTES + sum(map(getsizeof, item.values()))
    return None


def is_clients_message(item: Json) -> bool:
    is_message = item.get("type", "message") == "message"
    return is_message and item.get("role") in ("user", "system", "developer")


def is_plain_output(item: Json) -> bool:
    """Whether pydantic would leave it as it is."""
    return (
        item.keys() == {"type", "call_id", "output"}
        and item["type"] == "function_call_output"
        and type(item["call_id"]) is str
        and (type(item["output"]) is str or _is_plain_text(item["output"]))
    )


def _plain_clients_message(item: Json) -> tuple[Json, int] | None:
    """pydantic sorts its keys, which a template may show."""
    message, content = dict(sorted(item.items())), item.get("content")
    if type(content) is str:
        return message, _ITEM_BYTES + getsizeof(content)
    if not (content and _is_plain_text(content)):
        return None
    message["content"] = [{"text": part["text"], "type": "input_text"} for part in content]
    return message, _ITEM_BYTES + sum([_ITEM_BYTES + getsizeof(part["text"]) for part in content])


def _is_plain_text(parts: object) -> bool:
    return type(parts) is list and all(
        type(part) is dict
        and part.keys() == {"type", "text"}
        and part["type"] == "input_text"
        and type(part["text"]) is str
        for part in parts
    )


def _assistants_text(item: Json) -> str | None:
    parts = item.get("content")
    if not (item.get("role") == "assistant" and item.keys() <= _MESSAGE_KEYS):
        return None
    if not (type(parts) is list and len(parts) == 1 and type(part := parts[0]) is dict):
        return None
    is_text = part.get("type") == "output_text" and part.keys() <= _TEXT_KEYS
    is_bare = part.get("annotations", []) == part.get("logprobs", []) == []
    return text if is_text and is_bare and type(text := part.get("text")) is str else None
