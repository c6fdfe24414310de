"""Reading and writing JSON with the results of Python's own module, which vLLM uses, but faster."""

import gc
import json
from contextlib import suppress
from typing import Any

import msgspec
import orjson

from .errors import MALFORMED, Reason, RequestError
from .requests import Json
from .settings import Limits

SURROGATE_MESSAGE = (
    "The request holds half of a surrogate pair (an escape from \\ud800 to \\udfff on its own), "
    "which is not text. Cut strings between characters, not between UTF-16 units."
)
_COUNT_FIRST_BYTES = 3 << 20


class _Skipped(msgspec.Struct, gc=False):
    pass


class _Outline(msgspec.Struct):
    messages: list[_Skipped] = []


# Not orjson, which turns integers above 64 bits into floats.
_decode = msgspec.json.Decoder().decode
_decode_outline = msgspec.json.Decoder(_Outline).decode


def read_body(text: bytes, limits: Limits) -> Json:
    """A request's body, within the limits."""
    if len(text) > _COUNT_FIRST_BYTES and text.count(b"{") > limits.max_messages:
        # Counting messages without building them refuses a body of millions in milliseconds.
        with suppress(ValueError, RecursionError):  # The full parse below names the fault.
            check_message_count(len(_decode_outline(text).messages), limits)
    return check_counts(read_object(text, "body", limits), limits)


def check_counts(body: Json, limits: Limits) -> Json:
    messages, count = body.get("messages") or body.get("input"), list_length(body.get("tools"))
    if isinstance(messages, list):
        check_message_count(len(messages), limits)
        count += sum(map(parts_in, messages))
    check_part_count(count, limits)
    return body


def parts_in(message: object) -> int:
    if type(message) is not dict:
        return 0
    return list_length(message.get("content")) + list_length(message.get("tool_calls"))


def list_length(value: object) -> int:
    return len(value) if type(value) is list else 0


def check_part_count(count: int, limits: Limits) -> None:
    if count > limits.max_parts:
        raise RequestError(
            f"The request has {count} content parts, tool calls and tools, and the limit is "
            f"{limits.max_parts}. Send fewer, or raise --max-parts.",
            reason=Reason.LIMIT_EXCEEDED,
        )


def read_object(text: bytes | str, field: str, limits: Limits) -> Json:
    try:
        value = _parse(text)
    except RecursionError:
        raise _too_deep(field, limits) from None
    except UnicodeEncodeError:
        raise RequestError(SURROGATE_MESSAGE, field) from None
    except ValueError as error:
        raise RequestError(f"{field} is not valid JSON: {error}", field, kind=MALFORMED) from None
    if not isinstance(value, dict):
        raise RequestError(
            f"{field} must be a JSON object, not {type(value).__name__}", field, kind=MALFORMED
        )
    _check_depth([value], limits.max_json_depth, field, limits)
    return value


def read_list(texts: list[memoryview], limits: Limits) -> list[Any]:
    """The items of a list that is a field of a body, from the JSON of each."""
    try:
        values = list(map(_decode, texts))
    except (ValueError, RecursionError):
        return read_object(b'{"a":[%s]}' % b",".join(texts), "body", limits)["a"]
    _check_depth(values, limits.max_json_depth - 2, "body", limits)
    return values


def _check_depth(level: list[Any], most: int, field: str, limits: Limits) -> None:
    for _ in range(most + 1):
        # The items of all the lists and dicts of one level, gathered in C.
        if not (level := gc.get_referents(*level)):
            return
    raise _too_deep(field, limits)


def check_message_count(count: int, limits: Limits) -> None:
    if count > limits.max_messages:
        raise RequestError(
            f"messages has {count} entries, and the limit is {limits.max_messages}. "
            "Send fewer, or raise --max-messages.",
            "messages",
            Reason.LIMIT_EXCEEDED,
        )


def write(value: object) -> bytes:
    try:
        return orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS)
    except TypeError:  # An integer above 64 bits.
        return json.dumps(value, separators=(",", ":")).encode()


def write_ids(packed: bytes) -> bytes:
    import numpy as np  # Here, as the front reads JSON too and has no other use for it.

    return orjson.dumps(np.frombuffer(packed, np.uint32), option=orjson.OPT_SERIALIZE_NUMPY)


def _parse(text: bytes | str) -> Any:
    try:
        return _decode(text)
    except ValueError:
        # Python's parser also takes NaN, a byte order mark, UTF-16 and lone surrogates.
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()
        return value


def _too_deep(field: str, limits: Limits) -> RequestError:
    return RequestError(
        f"{field} is nested more than {limits.max_json_depth} levels deep. "
        "Flatten it, or raise --max-json-depth.",
        field,
        Reason.LIMIT_EXCEEDED,
    )
