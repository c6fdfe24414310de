"""Parses a request's bytes. Servers do that themselves, so that a bad message is a plain error."""

from typing import Any, TypeVar, cast

from google.protobuf.message import DecodeError, Message

from ..core.errors import Reason, RequestError

M = TypeVar("M", bound=Message)

# Parsed, an empty message of two bytes takes a hundred, and protobuf has no limit on their number.
_COUNT_FIRST_BYTES, _MOST_FIELDS = 2 << 20, 500_000
_VARINT, _WITH_LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def parse(kind: type[M], body: bytes | memoryview) -> M:
    try:
        if len(body) > _COUNT_FIRST_BYTES and _has_too_many_fields(kind.DESCRIPTOR, body):
            message = f"The message has more than {_MOST_FIELDS} fields. Send less."
            raise RequestError(message, None, Reason.LIMIT_EXCEEDED)
        return kind.FromString(cast(bytes, body))  # It takes any buffer.
    except (DecodeError, IndexError):
        raise RequestError(
            f"The message is not a valid {kind.DESCRIPTOR.full_name}. Are its strings UTF-8?"
        ) from None


def _has_too_many_fields(descriptor: Any, body: bytes | memoryview) -> bool:
    """A string or a packed list counts as one."""
    at, enclosing = 0, [(descriptor, len(body))]
    for _ in range(_MOST_FIELDS):
        while at >= enclosing[-1][1]:
            enclosing.pop()
            if not enclosing:
                return False
        tag, at = _varint(body, at)
        if tag & 7 not in (_VARINT, _WITH_LENGTH):
            at += _FIXED_BYTES.get(tag & 7, 0)
            continue
        size, at = _varint(body, at)
        if tag & 7 == _WITH_LENGTH:
            field = enclosing[-1][0].fields_by_number.get(min(tag >> 3, 1 << 29))
            if field and field.message_type:
                enclosing.append((field.message_type, at + size))
            else:
                at += size
    return True


def _varint(body: bytes | memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = body[at], at + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise DecodeError
