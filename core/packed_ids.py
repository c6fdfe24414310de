"""Token IDs as one buffer, with no Python object for each token."""

import sys
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from .errors import RequestError

assert sys.byteorder == "little", "packed IDs go on the wire as they are"


class PackedIds(Sequence[int]):
    """Stands in for the list that vLLM hands to parsers, so it reads and compares like one."""

    __slots__ = ("_ids", "data")

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._ids = memoryview(data).cast("I")

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: Any) -> Any:
        return self._ids[index].tolist() if isinstance(index, slice) else self._ids[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._ids)

    def __reversed__(self) -> Iterator[int]:
        return iter(self._ids[::-1])

    def __eq__(self, other: object) -> bool:
        return self[:] == other


def pack(token_ids: Sequence[int]) -> bytes:
    if type(token_ids) is PackedIds:
        return token_ids.data
    try:
        return array("I", token_ids).tobytes()
    except OverflowError:
        raise RequestError("prompt has a token ID that does not fit 32 bits.", "prompt") from None
