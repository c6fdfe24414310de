"""Takes large base64 files out of a body's JSON, and leaves a short `attachment:` URL for each.

Equal files get the same URL for as long as a remembered message holds one of them. So the later
steps scan, compare and keep only a short text, and each file is held once, decoded.
"""

import binascii
import re
import secrets
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import msgspec
import pybase64
import xxhash

from .....core.requests import PART_TYPES, Api, Json
from ....upstream.media.unread_file import FRAME_LIST_HEAD

FOLLOWS = {
    "history": [
        "vllm.entrypoints.anthropic.serving:AnthropicServingMessages._convert_image_source_to_url",
        "vllm.multimodal.media.connector:MediaConnector._load_data_url",
        "vllm.multimodal.media.image:ImageMediaIO.load_base64",
    ],
}

_PROBE_BYTES = 16 << 10
_MEDIA_TYPE = r"[\w/+.-]{0,64}"
_BASE64_START = re.compile(rb"(data:%s;base64,|)[A-Za-z0-9+/]{32}" % _MEDIA_TYPE.encode())
_URL_START = f"attachment:{secrets.token_hex(12)}"  # No client's own text can be taken for one.
_URL = re.compile(rb"%s\d+" % _URL_START.encode())
_NUMBERS = count()
_SALT, _SALT_SEARCH_BYTES = re.compile(rb'"cache_salt"\s*:\s*("[^"\\]*")'), 2048


class InlineFile(msgspec.Struct, weakref=True, eq=False):
    data: bytes
    url: bytes
    is_data_url: bool
    """Whether `url` replaces a whole data URL, or bare base64."""


class ShortBody(msgspec.Struct):
    text: bytes
    files: dict[bytes, InlineFile] = {}
    """By their URLs."""
    sent: dict[bytes, memoryview] = {}
    """The text that each URL replaces."""

    def files_in(self, part: bytes) -> list[InlineFile]:
        """One for each of their URLs in that part of `text`."""
        return [self.files[one] for one in _URL.findall(part)] if self.files else []

    def as_sent(self, part: bytes) -> bytes:
        return _URL.sub(lambda found: self.sent[found[0]], part)


class InlineFiles:
    def __init__(self) -> None:
        self._held = WeakValueDictionary[Hashable, InlineFile]()

    def take_out(self, text: bytes) -> ShortBody:
        """Takes any long string of valid base64. `as_attachments` tells whether it is media."""
        body, pieces, copied, view = ShortBody(text), list[bytes](), 0, memoryview(text)
        for begin, end, head in _long_strings(text):
            if head.lower() == FRAME_LIST_HEAD.encode():  # Its type tells vLLM how to read it.
                continue
            try:
                data = pybase64.b64decode(view[begin + len(head) : end], validate=True)
            except binascii.Error:
                continue
            # The last characters have spare bits, in which two texts of one file may differ.
            key = _likely_salt(text), head, text[end - 4 : end], xxhash.xxh3_64_intdigest(data)
            if (file := self._held.get(key)) is None or file.data != data:
                url = f"{_URL_START}{next(_NUMBERS)}".encode()
                file = self._held[key] = InlineFile(data, url, bool(head))
            body.files[file.url], body.sent[file.url] = file, view[begin:end]
            pieces += text[copied:begin], file.url
            copied = end
        if pieces:
            body.text = b"".join([*pieces, text[copied:]])
        return body


def _likely_salt(text: bytes) -> bytes:
    """The JSON of a body's `cache_salt`, if that is near one of its ends."""
    found = _SALT.search(text[:_SALT_SEARCH_BYTES] + text[-_SALT_SEARCH_BYTES:])
    return found[1] if found else b""


def _long_strings(text: bytes) -> Iterator[tuple[int, int, bytes]]:
    """The long strings that begin like base64: each one's bounds, and any data URL's head."""
    at = 0
    while (end := text.find(b'"', at)) >= 0:
        if end - at >= _PROBE_BYTES:
            begin = text.rfind(b'"', 0, at) + 1
            if begin and (start := _BASE64_START.match(text, begin)):
                yield begin, end, start[1]
        at = max(at + _PROBE_BYTES, end + 1)


def as_attachments(api: Api, message: Json, files: list[InlineFile]) -> dict[str, bytes]:
    """The files by their URLs. Empty unless each stands where vLLM reads it as media."""
    by_url = {file.url.decode(): file for file in files}
    placed = sum(
        type(url) is str and url in by_url and by_url[url].is_data_url == is_data_url
        for url, is_data_url in _media_urls(api, message)
    )
    return {url: file.data for url, file in by_url.items()} if placed == len(files) else {}


def _media_urls(api: Api, message: Json) -> Iterator[tuple[Any, bool]]:
    """Each item's URL, and whether the API wants a whole data URL there, or bare base64.

    An Anthropic source whose data was taken out is changed into a source with a URL.
    """
    role = message.get("role")
    if api == "messages" and role == "user":
        results = _parts(message.get("content"), "tool_result")
        for holder in (message, *results):
            for part in _parts(holder.get("content"), "image"):
                if _was_taken_out(source := part.get("source", {})):
                    source.update(type="url", url=source.pop("data"))
                    yield source["url"], False
    elif api == "responses" and (role == "user" or message.get("type") == "function_call_output"):
        is_output = message.get("type") == "function_call_output"
        for part in _parts(message.get("output" if is_output else "content"), "input_image"):
            yield part.get("image_url"), True
    elif api == "chat" and role in ("user", "tool"):
        for kind in PART_TYPES.values():
            for given in [part.get(kind) for part in _parts(message.get("content"), kind)]:
                yield given.get("url") if type(given) is dict else given, True
        for part in _parts(message.get("content"), "input_audio"):
            if type(given := part.get("input_audio")) is dict and given.get("format") in (
                "wav",
                "mp3",
            ):
                yield given.get("data"), False


def _parts(content: object, kind: str) -> list[Json]:
    parts = content if type(content) is list else ()
    return [part for part in parts if type(part) is dict and part.get("type") == kind]


def _was_taken_out(source: Any) -> bool:
    if not (type(source) is dict and source.get("type") == "base64"):
        return False
    data, media_type = source.get("data"), source.get("media_type", "")
    is_url = type(data) is str and data.startswith(_URL_START)
    return is_url and type(media_type) is str and bool(re.fullmatch(_MEDIA_TYPE, media_type))
