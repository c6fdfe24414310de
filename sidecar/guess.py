"""What the front can tell of a request without parsing it. A wrong guess only costs time."""

import re
import zlib
from itertools import islice

from tokenside.v1 import render_pb2

from ..core.errors import RequestError
from ..serving.messages import parse
from . import decode
from .frames import Kind

_HEAD_BYTES = 1 << 17
_SMALL_BYTES = 1024
_LOOKS = 2000
_HUGE_BYTES = 8 << 20
_FIRST_USER = re.compile(rb'user(?:(?<="user)"|(?<=\n\x04user))')  # In JSON, or typed.
_LAYOUT_ONLY = re.compile(rb'"mm_payload"\s*:\s*"(none|metadata)"')


def conversation(body: bytes) -> int:
    """Equal for the turns of one conversation, whose first user message stays the same.

    0 for a request that is too small for a worker to remember.
    """
    if len(body) < _SMALL_BYTES:
        return 0
    found = _FIRST_USER.search(body, 0, _HEAD_BYTES)
    start = found.end() if found else 0
    return zlib.crc32(body[start : start + 96])


def is_heavy(kind: Kind, body: bytes, layout_on: bool, http_tensors: bool) -> bool:
    """Whether a request may hold a worker for long: mostly, whether it needs pixels."""
    if len(body) > _HUGE_BYTES:
        return True
    if kind in (Kind.HTTP_CHAT, Kind.HTTP_MESSAGES, Kind.HTTP_RESPONSES):
        if b'_url"' not in body and b'"image"' not in body:
            return False
        tensors = b'"tensors"' in body or (http_tensors and not _LAYOUT_ONLY.search(body))
        return tensors or not layout_on
    if kind not in (Kind.GRPC_CHAT, Kind.GRPC_MESSAGES, Kind.GRPC_RESPONSES):
        return False
    try:
        if layout_on and decode.media_payload(kind, body) != render_pb2.MEDIA_PAYLOAD_TENSORS:
            return False
        if kind is not Kind.GRPC_CHAT:
            return b"image/" in body
        request = parse(render_pb2.RenderChatRequest, body)
    except RequestError:
        return False
    # Bounded, since this runs on the loop that answers health checks.
    latest = islice(reversed(request.chat.messages), _LOOKS)
    parts = islice((part for message in latest for part in message.parts), _LOOKS)
    return b'_url"' in request.openai_json or any(part.HasField("media") for part in parts)
