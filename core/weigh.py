"""The memory that parsed data holds, which may be thirty times the size of its JSON."""

from sys import getsizeof
from typing import Any

from pydantic import BaseModel

_ALLOCATOR_BYTES = 8  # Python rounds each object up to a multiple of 16 bytes.


def weigh(*roots: object) -> int:
    """Counts each object once. It looks inside plain containers and pydantic's models only."""
    seen: dict[int, Any] = {}
    pending: list[Any] = list(roots)
    for value in pending:
        if id(value) in seen:
            continue
        seen[id(value)] = value
        kind = type(value)
        if kind is str:
            continue
        if kind is dict:
            pending += value
            pending += value.values()
        elif kind is list or kind is tuple:
            pending += value
        elif isinstance(value, BaseModel):
            pending += vars(value), value.model_fields_set, value.model_extra
    return sum(map(getsizeof, seen.values())) + _ALLOCATOR_BYTES * len(seen)
