"""Splits a request's bytes into its messages and all the rest, without building either."""

import re
import secrets
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import msgspec
import numpy as np

from .....core.fast_paths import StepAside
from .....core.limits import check_message_count, may_have_too_many_values
from .....core.requests import TypedChat
from .....core.settings import Limits

# Replaces the messages that need no scan. No client can know it, so it proves where they stood.
_SKIPPED = b'"%s"' % secrets.token_hex(16).encode()
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_SALT = re.compile(rb'"cache_salt"\s*:\s*("[^"\\]*")')
_SALT_SEARCH_BYTES = 2048
_ABSENT = msgspec.Raw()
_Edit = tuple[int, int, bytes]


class Split(msgspec.Struct):
    text: bytes
    start: int
    """Where the first message begins. 0 for a typed request, whose text is only its messages."""
    spans: list[tuple[int, int]]
    """Where each message begins and ends in `text`, apart from the skipped ones."""
    settings: bytes
    """The body, whose messages are to be ignored, with null for `tools` and `system`."""
    tools: bytes = b""
    system: bytes = b""
    salt: bytes = b""


def likely_salt(text: bytes) -> bytes:
    """The JSON of a body's `cache_salt`, if that is near one of its ends."""
    found = _SALT.search(text[:_SALT_SEARCH_BYTES] + text[-_SALT_SEARCH_BYTES:])
    return found[1] if found else b""


def split_typed(chat: TypedChat) -> Split:
    if not (pieces := chat.message_bytes()):
        raise StepAside("invalid")
    spans = list(pairwise(accumulate(map(len, pieces), initial=0)))
    return Split(b"".join(pieces), 0, spans, chat.settings_bytes(), salt=chat.salt())


class _Scanned:
    """`text` is the `whole` body, or that body with `_SKIPPED` in place of its first messages."""

    def __init__(self, whole: bytes, text: bytes) -> None:
        self.whole, self.text = whole, text
        self.decoded = text
        """What the decoder was given. Its places are those of `text`."""

    def span_of(self, view: msgspec.Raw) -> tuple[int, int]:
        begin = _address(view) - _address(self.decoded)
        return begin, begin + len(view)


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

    def split(self, text: bytes) -> Split:
        scanned = _Scanned(text, text)
        outline = self._outline(scanned)
        if self._takes_one_text and outline.items and isinstance(outline.items, str):
            return self.split(self._with_text_as_message(text))
        if not (outline.items and isinstance(outline.items, list)):
            raise StepAside("invalid")
        check_message_count(len(outline.items), self._limits)
        start, _ = scanned.span_of(outline.items[0])
        return _split(scanned, start, start, outline, outline.items)

    def split_skipping(self, text: bytes, start: int, end: int) -> Split | None:
        """For a text that has whole messages from `start` to `end`, which are then not scanned.

        None if that turns out not to be the beginning of the body's own list.
        """
        scanned = _Scanned(text, text[:start] + _SKIPPED + text[end:])
        try:
            outline = self._outline(scanned)
        except StepAside:
            return None
        items = outline.items if isinstance(outline.items, list) else []
        if not 0 < len(items) <= self._limits.max_messages or bytes(items[0]) != _SKIPPED:
            return None
        return _split(scanned, start, start + len(_SKIPPED), outline, items[1:])

    def _with_text_as_message(self, text: bytes) -> bytes:
        """A Responses body whose `input` is a text means one message of a user."""
        try:
            given = self._decode_raw(text)["input"]
        except ValueError:
            raise StepAside("json") from None
        begin = _address(given) - _address(text)
        listed = b'[{"role":"user","content":%s}]' % bytes(given)
        return _edited(text, [(begin, begin + len(given), listed)])

    def _outline(self, scanned: _Scanned) -> Any:
        if may_have_too_many_values(scanned.text, self._limits):
            raise StepAside("json")  # Even a view of each of millions of messages is too much.
        try:
            with suppress(ValueError):
                return self._decode(scanned.text)
            # msgspec refuses half of a surrogate pair, even in a string that it skips.
            scanned.decoded = _SURROGATE_ESCAPE.sub(rb"\\u00", scanned.text)
            return self._decode(scanned.decoded)
        except (ValueError, RecursionError):  # Python's parser takes more, such as NaN.
            raise StepAside("json") from None


def _split(
    scanned: _Scanned, start: int, end: int, outline: Any, items: list[msgspec.Raw]
) -> Split:
    """In the scanned text the messages begin at `start`, and `items` follow `end`."""
    text, spans, skipped_bytes = scanned.text, [], len(scanned.whole) - len(scanned.text)
    for item in items:
        begin = text.find(b"{", end)
        if begin < 0 or memoryview(item)[0] != ord("{"):
            raise StepAside("json")
        end = begin + len(item)
        spans.append((begin + skipped_bytes, end + skipped_bytes))
    edits: list[_Edit] = [(start, end, b"")]
    fields = outline.tools, outline.system, outline.cache_salt
    places = [scanned.span_of(field) if len(field) else (0, 0) for field in fields]
    edits += [(begin, stop, b"null") for begin, stop in places[:2] if stop]
    tools, system, salt = [text[begin:stop] for begin, stop in places]
    settings = _edited(text, sorted(edits))
    return Split(scanned.whole, start, spans, settings, tools, system, salt)


def _edited(text: bytes, edits: list[_Edit]) -> bytes:
    pieces, copied = list[bytes](), 0
    for start, end, replacement in edits:
        pieces += text[copied:start], replacement
        copied = end
    return b"".join((*pieces, text[copied:]))


def _address(buffer: Any) -> int:
    """A `Raw` is a view into its text, and only its address tells where it begins."""
    return np.frombuffer(buffer, np.uint8).__array_interface__["data"][0]
