"""Splits a request into the bytes of each message and of all the rest, without building either."""

import re
import secrets
from typing import Any

import msgspec
from msgspec import Raw

from .....core.fast_paths import StepAside
from .....core.json_text import read_object
from .....core.limits import check_message_count, may_have_too_many_values
from .....core.settings import Limits
from ....upstream.conversations.messages import ChatSchema
from ...typed import TypedChat


class _Key(str):
    """A dict keeps every one of these, so that the earlier value of a repeated key is not lost."""

    __slots__ = ()
    __hash__ = object.__hash__


_Field = list[Raw] | dict[_Key, Raw] | str | int | float | bool | None
_decode_pairs = msgspec.json.Decoder(dict[_Key, _Field], dec_hook=type.__call__).decode
_SURROGATE_ESCAPE = re.compile(rb"\\u(?=[dD][89a-fA-F])")
_HIDDEN_ESCAPE = b"\\n" + secrets.token_hex(16).encode()  # No client's own text can hold this.


class Split(msgspec.Struct):
    messages: list[Raw]
    settings: bytes
    """The rest of the body. In JSON, the messages, the tools and any system prompt are null."""
    salt: bytes
    tools: bytes = b""
    system: bytes = b""


def split_typed(chat: TypedChat) -> Split:
    if not (messages := chat.message_bytes()):
        raise StepAside("invalid")
    return Split(list(map(Raw, messages)), chat.settings_bytes(), chat.salt())


def split_json(text: bytes, schema: ChatSchema, limits: Limits) -> Split:
    if may_have_too_many_values(text, limits):
        raise StepAside("json")  # Even a view of each of millions of messages is too much.
    try:
        return _split(_fields_of(text, limits), schema, limits)
    except (ValueError, RecursionError):
        pass
    # msgspec refuses half of a surrogate pair, even in a string that it skips. So those escapes are
    # hidden from it, and then put back.
    try:
        hidden = _SURROGATE_ESCAPE.sub(lambda _: _HIDDEN_ESCAPE, text)
        split = _split(_fields_of(hidden, limits), schema, limits)
    except (ValueError, RecursionError):  # Python's parser takes more, such as NaN.
        raise StepAside("json") from None
    rest = split.settings, split.salt, split.tools, split.system
    return Split([Raw(_restored(one)) for one in split.messages], *map(_restored, rest))


def _fields_of(text: bytes, limits: Limits) -> dict[str, Any]:
    pairs = _decode_pairs(text)
    fields = {str(key): value for key, value in pairs.items()}
    if len(fields) < len(pairs):  # vLLM refuses a replaced value too, if it cannot be read.
        read_object(text, "body", limits)
    return fields


def _split(fields: dict[str, Any], schema: ChatSchema, limits: Limits) -> Split:
    def take(key: str | None) -> bytes:
        if key not in fields:
            return b""
        value, fields[key] = fields[key], None
        return msgspec.json.encode(value)

    messages, fields[schema.list_key] = fields.get(schema.list_key), None
    if schema.list_key == "input" and messages and type(messages) is str:
        messages = [Raw(msgspec.json.encode({"role": "user", "content": messages}))]
    if not (messages and type(messages) is list):
        raise StepAside("invalid")
    check_message_count(len(messages), limits)
    tools, system = take("tools"), take(schema.system_key)
    salt = msgspec.json.encode(fields.get("cache_salt"))
    return Split(messages, msgspec.json.encode(fields), salt, tools, system)


def _restored(part: Raw | bytes) -> bytes:
    return bytes(part).replace(_HIDDEN_ESCAPE, b"\\u")
