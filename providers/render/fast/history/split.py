"""Splits a request's bytes into its messages and all the rest, without building either."""

import re
import secrets
from typing import Any

import msgspec
import numpy as np

from .....core.fast_paths import StepAside
from .....core.json_text import check_message_count
from .....core.settings import Limits

_SALT = re.compile(rb'"cache_salt"\s*:\s*("[^"\\]*")')
_SALT_SEARCH_BYTES = 2048
# Stands in for the skipped messages. No client can know it, so it shows where they stood.
_SKIPPED = b'"%s"' % secrets.token_hex(16).encode()
_COUNT_FIRST_BYTES, _MOST_COMMAS = 3 << 20, 500_000
_ABSENT = msgspec.Raw()
_Edit = tuple[int, int, bytes]


class Split(msgspec.Struct):
    text: bytes
    start: int
    """Where the first message begins. 0 for a typed request, whose text is only its messages."""
    spans: list[tuple[int, int]]
    """Of the messages that were not skipped."""
    settings: bytes
    """The body, whose messages are to be ignored, with null for `tools` and `system`."""
    tools: bytes = b""
    system: bytes = b""
    salt: bytes = b""


class JsonSplitter:
    def __init__(self, list_key: str, system_key: str | None, limits: Limits) -> None:
        """`system_key` names a field to split off too, because it may differ in every request."""
        self._limits = limits
        self._opening = re.compile(rb'"%s"\s*:\s*\[\s*(?={)' % list_key.encode())
        raw = [(name, msgspec.Raw, _ABSENT) for name in ("tools", "system", "cache_salt")]
        fields: list[Any] = [("items", list[msgspec.Raw] | str), *raw]
        names = {"items": list_key, "system": system_key or _SKIPPED.decode()[1:-1]}
        self._decode = msgspec.json.Decoder(
            msgspec.defstruct("Outline", fields, rename=names)
        ).decode
        self._decode_raw = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
        self._takes_one_text = list_key == "input"

    def likely_start(self, text: bytes) -> int | None:
        found = self._opening.search(text)
        return found.end() if found else None

    def split(self, text: bytes) -> Split | None:
        """None if the body has no list of messages."""
        outline = self._outline(text)
        if self._takes_one_text and outline.items and isinstance(outline.items, str):
            outline = self._outline(text := self._with_text_as_message(text))
        if not (outline.items and isinstance(outline.items, list)):
            return None
        check_message_count(len(outline.items), self._limits)
        start = _address(outline.items[0]) - _address(text)
        return _split(text, start, start, text, outline, outline.items)

    def split_skipping(self, text: bytes, start: int, end: int) -> Split | None:
        """For a text that has whole messages from `start` to `end`, which are then not scanned.

        None if that turns out not to be the beginning of the body's own list.
        """
        scanned = b"".join((text[:start], _SKIPPED, memoryview(text)[end:]))
        try:
            outline = self._outline(scanned)
        except StepAside:
            return None
        if not (isinstance(outline.items, list) and outline.items):
            return None
        if bytes(outline.items[0]) != _SKIPPED:
            return None
        if len(outline.items) > self._limits.max_messages:
            return None
        return _split(text, start, end, scanned, outline, outline.items[1:])

    def _with_text_as_message(self, text: bytes) -> bytes:
        """A Responses body whose `input` is a text means one message of a user."""
        given = self._decode_raw(text)["input"]
        begin = _address(given) - _address(text)
        listed = b'[{"role":"user","content":%s}]' % bytes(given)
        return _edited(text, [(begin, begin + len(given), listed)])

    def _outline(self, text: bytes) -> Any:
        if len(text) > _COUNT_FIRST_BYTES and text.count(b",") > _MOST_COMMAS:
            raise StepAside("json")  # Even a view of each of millions of messages is too much.
        try:
            return self._decode(text)
        except (ValueError, RecursionError):  # Python's parser takes more, such as NaN.
            raise StepAside("json") from None


def likely_salt(text: bytes) -> bytes:
    ends = text[:_SALT_SEARCH_BYTES] + text[-_SALT_SEARCH_BYTES:]
    found = _SALT.match(ends, at) if (at := ends.find(b'"cache_salt"')) >= 0 else None
    return found[1] if found else b""


def _split(
    text: bytes, start: int, end: int, scanned: bytes, outline: Any, items: list[msgspec.Raw]
) -> Split:
    """`outline` is that of `scanned`, which is `text` less what lies from `start` to `end`."""
    spans = []
    for item in items:
        begin = text.find(b"{", end)
        if begin < 0 or memoryview(item)[0] != ord("{"):
            raise StepAside("json")
        end = begin + len(item)
        spans.append((begin, end))
    edits: list[_Edit] = [(start, end - len(text) + len(scanned), b"")]
    for field in (outline.tools, outline.system):
        if len(field):
            begin = _address(field) - _address(scanned)
            edits.append((begin, begin + len(field), b"null"))
    tools, system, salt = map(bytes, (outline.tools, outline.system, outline.cache_salt))
    return Split(text, start, spans, _edited(scanned, edits), tools, system, salt)


def _edited(text: bytes, edits: list[_Edit]) -> bytes:
    pieces, copied = list[bytes](), 0
    for start, end, replacement in sorted(edits):
        pieces += text[copied:start], replacement
        copied = end
    return b"".join((*pieces, text[copied:]))


def _address(buffer: Any) -> int:
    """A `Raw` is a view into its text, and only its address tells where it begins."""
    return np.frombuffer(buffer, np.uint8).__array_interface__["data"][0]
