"""Reading and writing JSON with the results of Python's own module, which vLLM uses, but faster."""

import gc
import json
from contextlib import suppress
from typing import Any

import msgspec
import orjson

from .errors import MALFORMED, Reason, RequestError
from .limits import (
    arguments_in,
    check_arguments,
    check_counts,
    check_json_values,
    may_have_too_many_values,
)
from .requests import Json
from .settings import Limits

SURROGATE_MESSAGE = (
    "The request holds half of a surrogate pair (an escape from \\ud800 to \\udfff on its own), "
    "which is not text. Cut strings between characters, not between UTF-16 units."
)
# Not orjson, which turns integers above 64 bits into floats.
_decode = msgspec.json.Decoder().decode


def read_body(text: bytes, limits: Limits) -> Json:
    """A request's body, within the limits."""
    body = check_counts(read_object(text, "body", limits), limits)
    if len(text) > limits.max_json_values:
        check_arguments(arguments_in(body), limits)
    return body


def read_object(text: bytes | str, field: str, limits: Limits) -> Json:
    if len(text) > limits.max_json_values:
        data = text.encode(errors="replace") if isinstance(text, str) else text
        if may_have_too_many_values(data, limits):
            check_json_values([data], limits)
    try:
        value = _parse(text)
    except RecursionError:
        raise _too_deep(field, limits) from None
    except ValueError as error:
        raise RequestError(f"{field} is not valid JSON: {error}", field, kind=MALFORMED) from None
    if not isinstance(value, dict):
        raise RequestError(
            f"{field} must be a JSON object, not {type(value).__name__}", field, kind=MALFORMED
        )
    level: list[Any] = [value]
    for _ in range(limits.max_json_depth + 1):
        # The items of all the lists and dicts of one level, gathered in C.
        if not (level := gc.get_referents(*level)):
            return value
    raise _too_deep(field, limits)


def write(value: object) -> bytes:
    try:
        return orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS)
    except TypeError:  # An integer above 64 bits, or half of a surrogate pair.
        return json.dumps(value, separators=(",", ":")).encode()


def text_size(value: object) -> int | None:
    """The bytes of its JSON, or None if it holds half of a surrogate pair."""
    try:
        return len(orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS))
    except TypeError:
        with suppress(UnicodeEncodeError):
            return len(json.dumps(value, ensure_ascii=False, default=str).encode())
    return None


def check_is_text(value: object, field: str | None = None) -> None:
    if text_size(value) is None:
        raise RequestError(SURROGATE_MESSAGE, field)


def write_ids(packed: bytes | memoryview) -> bytes:
    import numpy as np  # Here, as the front reads JSON too and has no other use for it.

    return orjson.dumps(np.frombuffer(packed, np.uint32), option=orjson.OPT_SERIALIZE_NUMPY)


def _parse(text: bytes | str) -> Any:
    try:
        return _decode(text)
    except ValueError:
        # Python's parser also takes NaN, a byte order mark, UTF-16 and lone surrogates.
        return json.loads(text)


def _too_deep(field: str, limits: Limits) -> RequestError:
    return RequestError(
        f"{field} is nested more than {limits.max_json_depth} levels deep. "
        "Flatten it, or raise --max-json-depth.",
        field,
        Reason.LIMIT_EXCEEDED,
    )
