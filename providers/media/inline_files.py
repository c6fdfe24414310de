"""Files that came as base64 in a body's JSON, and bodies that lack those which a worker holds."""

import secrets
from itertools import count
from weakref import WeakValueDictionary

import pybase64

from ...core.requests import AbridgedJson

STAND_IN_START = f"attachment:{secrets.token_hex(12)}"  # No client's own text can be taken for one.
_NUMBERS = count()


class InlineFile:
    def __init__(self, data: bytes, head: bytes, base64: memoryview) -> None:
        """`head` is its data URL's, or empty for bare base64."""
        self.data, self.sent_bytes = data, len(head) + len(base64)
        # The last characters have spare bits, in which two texts of one file may differ.
        self._head, self._last = head, bytes(base64[-4:])
        self.number = next(_NUMBERS)
        self.stand_in = f"{STAND_IN_START}{self.number}".encode()
        _BY_NUMBER[self.number] = self

    @property
    def is_data_url(self) -> bool:
        return bool(self._head)

    def as_sent(self) -> bytes:
        return b"".join((self._head, memoryview(pybase64.b64encode(self.data))[:-4], self._last))


_BY_NUMBER = WeakValueDictionary[int, InlineFile]()


def held_file(number: int) -> InlineFile | None:
    """None once nothing in this process remembers it."""
    return _BY_NUMBER.get(number)


class JsonWithFiles(AbridgedJson):
    def __init__(self, pieces: list[bytes | InlineFile]) -> None:
        self.pieces = pieces
        """Text and files by turns, with text at both ends."""

    def whole(self) -> bytes:
        return b"".join([one if isinstance(one, bytes) else one.as_sent() for one in self.pieces])

    def without_files(self) -> bytes:
        return b"".join([piece for piece in self.pieces if isinstance(piece, bytes)])
