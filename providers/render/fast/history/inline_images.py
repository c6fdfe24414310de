"""Takes large base64 images out of a body's JSON, which then need not be scanned or copied."""

import binascii
import re
import secrets
from collections.abc import Iterator
from itertools import count
from typing import Any

import pybase64

from .....core.json_text import read_list
from .....core.requests import Api, Json
from .....core.settings import Limits

Stretch = tuple[int, int]

_PROBE_BYTES = 16 << 10
_MEDIA_TYPE = r"[\w/+.-]{0,64}"
_BASE64_START = re.compile(rb"(data:%s;base64,)?[A-Za-z0-9+/]{32}" % _MEDIA_TYPE.encode())
_SECRET = secrets.token_hex(12)  # So that no client's own text is taken for a stand-in.
_NUMBERS = count()


def long_stretches(text: bytes, start: int) -> list[Stretch]:
    """Those from `start` on that lie between two quotes, have no escape, and look like base64."""
    stretches, at = [], start
    while (end := text.find(b'"', at)) >= 0:
        if end - at >= _PROBE_BYTES:
            begin = text.rfind(b'"', start, at) + 1
            if begin and _BASE64_START.match(text, begin) and text.find(b"\\", begin, end) < 0:
                stretches.append((begin, end))
        at = max(at + _PROBE_BYTES, end + 1)
    return stretches


def read_with_attachments(
    api: Api, text: bytes, span: Stretch, stretches: list[Stretch], limits: Limits
) -> tuple[Json, dict[str, bytes]] | None:
    """The message at `span`, with an `attachment:` URL for each of its stretches, and their files.

    None unless each stretch is sound base64, in a place where vLLM reads only an image.
    """
    pieces, copied, by_url = list[bytes](), span[0], dict[str, Stretch]()
    for begin, end in stretches:
        by_url[url := f"attachment:{_SECRET}{next(_NUMBERS)}"] = begin, end
        pieces += text[copied:begin], url.encode()
        copied = end
    (message,) = read_list([memoryview(b"".join([*pieces, text[copied : span[1]]]))], limits)
    files = {}
    for url, is_data_url in _image_urls(api, message):
        if type(url) is str and url in by_url:
            begin, end = by_url[url]
            head = _BASE64_START.match(text, begin)
            if not head or bool(head[1]) != is_data_url:
                return None
            try:
                encoded = memoryview(text)[begin + len(head[1] or b"") : end]
                files[url] = pybase64.b64decode(encoded, validate=True)
            except binascii.Error:
                return None
    return (message, files) if len(files) == len(by_url) else None


def _image_urls(api: Api, message: Json) -> Iterator[tuple[Any, bool]]:
    """Each with whether its stretch must be a whole data URL, and not bare base64.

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
    is_stand_in = type(data) is str and data.startswith(f"attachment:{_SECRET}")
    return is_stand_in and type(media_type) is str and bool(re.fullmatch(_MEDIA_TYPE, media_type))
