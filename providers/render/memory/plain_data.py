"""Exact copies of parsed JSON and its like."""

import marshal
from copy import deepcopy
from typing import TypeVar

T = TypeVar("T")


def exact_bytes(value: object) -> bytes | None:
    """None if it holds anything but plain data."""
    try:
        return marshal.dumps(value, 2)  # type: ignore[arg-type]  # Later versions show sharing.
    except ValueError:
        return None


def copied(value: T) -> T:
    """For code that may change what it is given, as some versions of transformers do."""
    return marshal.loads(data) if (data := exact_bytes(value)) else deepcopy(value)
