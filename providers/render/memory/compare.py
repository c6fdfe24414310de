"""Finds how far a stage's new input matches its last one."""

from collections.abc import Sequence
from itertools import compress, count
from operator import is_not, ne

import numpy as np

from .plain_data import exact_bytes


def same(one: object, other: object) -> bool:
    """Whether nothing can tell the two apart. `==` overlooks key order, and takes 1 for 1.0."""
    if one is other:
        return True
    if type(one) is not type(other) or one != other:
        return False
    return type(one) in (str, int) or exact_bytes(one) == exact_bytes(other) is not None


def same_items(one: Sequence[object], other: Sequence[object]) -> int:
    """How many items at the start are the `same`."""
    for index in compress(count(), map(is_not, one, other)):
        if not same(one[index], other[index]):
            return index
    return min(len(one), len(other))


def equal_items(one: Sequence[object], other: Sequence[object]) -> int:
    return next(compress(count(), map(ne, one, other)), min(len(one), len(other)))


def equal_tokens(one: bytes, other: bytes) -> int:
    """How many packed IDs at the start are equal."""
    size = min(len(one), len(other)) // 4
    if one.startswith(memoryview(other)[: 4 * size]):
        return size
    return int((np.frombuffer(one, "<u4", size) != np.frombuffer(other, "<u4", size)).argmax())
