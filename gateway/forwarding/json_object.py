"""Edits the members of a JSON object, and leaves every other character as it was.

Parsing a body and writing it again could reorder keys and change numbers, and so the prompt. The
values are read by Python's own parser, as vLLM reads them: a body must not mean one thing here and
another to the engine.
"""

import json
import re
from typing import Any, NamedTuple

_SPACE = r"[ \t\n\r]*"
_OPENING = re.compile(rf"{_SPACE}\{{")
_CLOSING = re.compile(rf"{_SPACE}\}}{_SPACE}")
_KEY = re.compile(rf'{_SPACE}("(?:[^"\\]++|\\.)*+"){_SPACE}:{_SPACE}')
_COMMA = re.compile(rf"({_SPACE}),")
_MOST_MEMBERS = 10_000  # Each takes a pass of a loop in Python.
_read_value = json.JSONDecoder().raw_decode


class Member(NamedTuple):
    key: str
    value: Any
    """As it was read. An edit changes only `text`."""
    before: str
    """The key and the colon, with the white space around them."""
    text: str
    after: str = ""


class JsonObject:
    def __init__(self, text: str) -> None:
        """Raises `ValueError` for other text, and `RecursionError` or `OverflowError` for an
        object that is too deep or too wide to read."""
        if not (opening := _OPENING.match(text)):
            raise ValueError("not an object")
        self._opening, at = opening[0], opening.end()
        self.members: list[Member] = []
        goes_on = not _CLOSING.fullmatch(text, at)
        while goes_on and (key := _KEY.match(text, at)):
            if len(self.members) == _MOST_MEMBERS:
                raise OverflowError("too many members")
            value, end = _read_value(text, key.end())
            comma = _COMMA.match(text, end)
            own_text, after = text[key.end() : end], comma[1] if comma else ""
            self.members.append(Member(json.loads(key[1]), value, key[0], own_text, after))
            goes_on, at = bool(comma), comma.end() if comma else end
        if goes_on or not _CLOSING.fullmatch(text, at):
            raise ValueError("not valid JSON")
        self._closing = text[at:]

    def __str__(self) -> str:
        members = ",".join([one.before + one.text + one.after for one in self.members])
        return "".join([self._opening, members, self._closing])

    def find(self, key: str) -> Member | None:
        """Of several members with that key, the last one counts."""
        return next((one for one in reversed(self.members) if one.key == key), None)

    def get(self, key: str) -> Any:
        member = self.find(key)
        return member and member.value

    def set(self, key: str, text: str) -> None:
        """`text` is the value's JSON. A new member comes last."""
        if (old := self.find(key)) is None:
            self.members.append(Member(key, None, f"{json.dumps(key)}:", text))
        self.members = [one._replace(text=text) if one is old else one for one in self.members]

    def remove(self, key: str) -> None:
        self.members = [one for one in self.members if one.key != key]
