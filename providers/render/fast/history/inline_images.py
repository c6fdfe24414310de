"""Takes large base64 images out of a body's JSON, and leaves a short stand-in for each.

Equal images get the same stand-in for as long as a remembered message holds one of them. So all
that follows can scan, compare and keep the short text, and a file is held once, decoded.
"""

import binascii
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any
from weakref import WeakValueDictionary

import msgspec
import pybase64
import xxhash

from .....core.requests import Api, Json
from .....core.results import FilePlace
from ....media.inline_files import STAND_IN_START, InlineFile

_PROBE_BYTES = 16 << 10
_MEDIA_TYPE = r"[\w/+.-]{0,64}"
_BASE64_START = re.compile(rb"(data:%s;base64,|)[A-Za-z0-9+/]{32}" % _MEDIA_TYPE.encode())
_STAND_IN = re.compile(rb"%s\d+" % STAND_IN_START.encode())


class ShortBody(msgspec.Struct):
    text: bytes
    files: dict[bytes, InlineFile] = {}
    """By stand-in."""
    places: list[FilePlace] = []
    """In the body as it was sent."""

    @property
    def sent_bytes(self) -> int:
        return sum([file.sent_bytes for file in self.files.values()])

    def files_in(self, part: bytes | memoryview) -> list[InlineFile]:
        """One for each stand-in in that part of `text`."""
        return [self.files[one] for one in _STAND_IN.findall(part)] if self.files else []

    def as_sent(self, part: memoryview) -> memoryview:
        return memoryview(_STAND_IN.sub(lambda found: self.files[found[0]].as_sent(), part))


class InlineImages:
    def __init__(self) -> None:
        self._held = WeakValueDictionary[Hashable, InlineFile]()

    def take_out(self, pieces: Sequence[bytes | InlineFile], salt: bytes) -> ShortBody:
        """Takes any long string of sound base64. `as_attachments` tells whether it is an image."""
        body, texts, at = ShortBody(b""), list[bytes](), 0
        for given in pieces:
            for piece in self._cut(given, salt) if isinstance(given, bytes) else (given,):
                if isinstance(piece, bytes):
                    texts.append(piece)
                    at += len(piece)
                else:
                    texts.append(piece.stand_in)
                    body.files[piece.stand_in] = piece
                    body.places.append((at, piece.sent_bytes, piece.number))
                    at += piece.sent_bytes
        body.text = b"".join(texts)
        return body

    def _cut(self, text: bytes, salt: bytes) -> Iterator[bytes | InlineFile]:
        copied = 0
        for begin, end, head in _long_strings(text):
            base64 = memoryview(text)[begin + len(head) : end]
            try:
                data = pybase64.b64decode(base64, validate=True)
            except binascii.Error:
                continue
            key = salt, head, text[end - 4 : end], xxhash.xxh3_64_intdigest(data)
            if (file := self._held.get(key)) is None or file.data != data:
                file = self._held[key] = InlineFile(data, head, base64)
            yield from (text[copied:begin], file)
            copied = end
        yield text[copied:]


def _long_strings(text: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Those that begin like base64: where each begins and ends, and its data URL's head, if any."""
    at = 0
    while (end := text.find(b'"', at)) >= 0:
        if end - at >= _PROBE_BYTES:
            begin = text.rfind(b'"', 0, at) + 1
            if begin and (start := _BASE64_START.match(text, begin)):
                yield begin, end, start[1]
        at = max(at + _PROBE_BYTES, end + 1)


def as_attachments(
    api: Api, messages: list[Json], files: list[InlineFile]
) -> dict[str, bytes] | None:
    """By their URLs. None unless each stands where vLLM reads only an image, in these messages."""
    by_url = {file.stand_in.decode(): file for file in files}
    placed = sum(
        type(url) is str and url in by_url and by_url[url].is_data_url == is_data_url
        for message in messages
        if type(message) is dict
        for url, is_data_url in _image_urls(api, message)
    )
    return {url: file.data for url, file in by_url.items()} if placed == len(files) else None


def _image_urls(api: Api, message: Json) -> Iterator[tuple[Any, bool]]:
    """Each with whether it must stand for a whole data URL, and not bare base64.

    An Anthropic source whose data is a stand-in is changed into one with that URL.
    """
    role = message.get("role")
    if api == "messages" and role == "user":
        results = _parts(message.get("content"), "tool_result")
        for holder in (message, *results):
            for part in _parts(holder.get("content"), "image"):
                if _has_a_stand_in(source := part.get("source", {})):
                    source.update(type="url", url=source.pop("data"))
                    yield source["url"], False
    elif api == "responses" and (role == "user" or message.get("type") == "function_call_output"):
        is_output = message.get("type") == "function_call_output"
        for part in _parts(message.get("output" if is_output else "content"), "input_image"):
            yield part.get("image_url"), True
    elif api == "chat" and role in ("user", "tool"):
        for part in _parts(message.get("content"), "image_url"):
            given = part.get("image_url")
            yield given.get("url") if type(given) is dict else given, True


def _parts(content: object, kind: str) -> list[Json]:
    parts = content if type(content) is list else ()
    return [part for part in parts if type(part) is dict and part.get("type") == kind]


def _has_a_stand_in(source: Any) -> bool:
    if not (type(source) is dict and source.get("type") == "base64"):
        return False
    data, media_type = source.get("data"), source.get("media_type", "")
    is_stand_in = type(data) is str and data.startswith(STAND_IN_START)
    return is_stand_in and type(media_type) is str and bool(re.fullmatch(_MEDIA_TYPE, media_type))
