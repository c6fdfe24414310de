"""Parses a request's bytes. Servers do that themselves, so that a bad message is a plain error."""

from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from ..core.errors import RequestError

M = TypeVar("M", bound=Message)


def parse(kind: type[M], body: bytes) -> M:
    try:
        return kind.FromString(body)
    except DecodeError:
        raise RequestError(
            f"The message is not a valid {kind.DESCRIPTOR.full_name}. Are its strings UTF-8?"
        ) from None
