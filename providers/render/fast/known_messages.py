"""The `history` fast path's reading: a message that a worker has seen is not parsed again.

Messages are remembered one by one, by their JSON's bytes, so the order and the company in which
they come back do not matter.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from cachetools import LRUCache
from pydantic import ValidationError

from ....core.errors import RequestError
from ....core.fast_paths import StepAside
from ....core.json_text import (
    check_message_count,
    check_part_count,
    list_length,
    parts_in,
    read_body,
)
from ....core.requests import Json
from ....core.settings import Limits
from ...media.urls import needs_fetching
from ..parsed import KnownMessage, Parsed
from ..run import Run
from .known_tools import KnownTools, shareable

_SMALLEST_BODY_BYTES = 4096
_SEARCH_BYTES = 1 << 16
_STAND_IN_TOOLS = b'[{"type":"function","function":{"name":"a"}}]'
# These change how a message is read, or make vLLM look at the messages' original form.
_FIELDS_THAT_CHANGE_PARSING = (
    "chat_template",
    "media_io_kwargs",
    "mm_processor_kwargs",
    "kv_transfer_params",
)


class _Outline(msgspec.Struct):
    messages: list[msgspec.Raw]
    tools: msgspec.Raw = msgspec.Raw()
    tool_choice: msgspec.Raw = msgspec.Raw()


_decode_outline = msgspec.json.Decoder(_Outline).decode


class KnownMessages:
    def __init__(self, limits: Limits, cache_bytes: int) -> None:
        self._limits = limits
        size = cache_bytes * 7 // 8
        self._messages = LRUCache[object, KnownMessage](size, _bytes_held)
        self._tools = KnownTools(cache_bytes - size)

    def read(self, text: bytes, validate: Callable[[Json], Parsed], run: Run) -> Parsed | None:
        """Validates a body with only its new messages. None if this path has nothing to offer."""
        if not (outline := _outline(text)):
            return None
        check_message_count(len(outline.messages), self._limits)
        found = [self._find(raw) for raw in outline.messages]
        new = [raw for raw, known in zip(outline.messages, found, strict=True) if not known]
        tools_json = shareable(outline.tools, outline.tool_choice)
        tools = self._tools.find(tools_json)

        body = read_body(_with_only(text, outline, new, keep_tools=not tools), self._limits)
        new_parts = list(map(parts_in, body["messages"]))
        parts = sum(new_parts) + sum(known.parts for known in found if known)
        check_part_count(parts + list_length(tools or body.get("tools")), self._limits)
        _check_options(body, run)
        try:
            parsed = validate(body)
            validated = list(map(_readable_again, parsed.body.messages))
        except (RequestError, ValidationError):
            return None  # This error would count only the new messages.

        learnt = map(self._remember, new, validated, new_parts)
        messages = [known or next(learnt) for known in found]
        parsed.body.messages = [message.validated for message in messages]
        if tools:
            parsed.body.tools = tools
        elif tools_json and parsed.body.tools:
            self._tools.remember(tools_json, parsed.body.tools)
        if tools_json:
            run.report.caches.append(("tools", int(bool(tools)), int(not tools)))
        run.report.caches.append(("messages", len(found) - len(new), len(new)))
        return replace(parsed, known_messages=messages)

    def _find(self, raw: msgspec.Raw) -> KnownMessage | None:
        message = self._messages.get(_key(raw))
        return message if message and message.json == raw else None

    def _remember(self, raw: msgspec.Raw, validated: Json, parts: int) -> KnownMessage:
        message = KnownMessage(raw.copy(), validated, parts)
        if _bytes_held(message) <= self._messages.maxsize:
            self._messages[_key(raw)] = message
        return message


def _key(raw: msgspec.Raw) -> tuple[int, bytes, bytes]:
    view = memoryview(raw)
    return len(view), bytes(view[:96]), bytes(view[-96:])  # Hashing it all would cost more.


def _bytes_held(message: KnownMessage) -> int:
    """Its JSON, the strings and image files that this and later stages make of it, and overhead."""
    return 4 * len(message.json) + 2000


def _outline(text: bytes) -> _Outline | None:
    if len(text) < _SMALLEST_BODY_BYTES or not _has_an_answer(text):
        return None
    try:
        outline = _decode_outline(text)
    except (ValueError, RecursionError):
        return None
    return outline if outline.messages else None


def _has_an_answer(text: bytes) -> bool:
    """A first turn has no history, and looking for one would only add a pass over its bytes."""
    mark = b'"assistant"'
    return text.find(mark, -_SEARCH_BYTES) >= 0 or text.find(mark, 0, _SEARCH_BYTES) >= 0


def _check_options(body: Json, run: Run) -> None:
    variables = body.get("chat_template_kwargs") or {}
    if (
        any(map(body.get, _FIELDS_THAT_CHANGE_PARSING))
        or type(variables) is not dict
        or "chat_template" in variables
    ):
        raise StepAside("request")
    if needs_fetching(body, run.media):
        raise StepAside("download")


def _readable_again(message: Json) -> Json:
    """pydantic leaves some lists as iterators that validate as they are read, once."""
    for key, value in message.items():
        if isinstance(value, Iterator):
            message[key] = list(value)
    return message


def _with_only(
    text: bytes, outline: _Outline, messages: list[msgspec.Raw], keep_tools: bool
) -> bytes:
    """The body's JSON with only these messages, and with a short stand-in for known tools."""
    first, last = outline.messages[0], outline.messages[-1]
    edits = [(_start(first, text), _start(last, text) + len(last), b",".join(messages))]
    if not keep_tools:
        start = _start(outline.tools, text)
        edits.append((start, start + len(outline.tools), _STAND_IN_TOOLS))
    pieces, copied = list[bytes](), 0
    for start, end, replacement in sorted(edits):
        pieces += text[copied:start], replacement
        copied = end
    return b"".join((*pieces, text[copied:]))


def _start(raw: msgspec.Raw, text: bytes) -> int:
    """A `Raw` is a view into `text`, and only its address tells where it begins."""
    return _address(raw) - _address(text)


def _address(buffer: Any) -> int:
    return np.frombuffer(buffer, np.uint8).__array_interface__["data"][0]
