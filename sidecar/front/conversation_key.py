"""Guesses which conversation a request continues, so that it goes to the worker that remembers it.

The front does not parse requests. A wrong guess only costs time.
"""

import re
import zlib

_HEAD_BYTES = 1 << 17
_SMALL_BYTES = 1024
_SAMPLE_BYTES = 96
_INTO_AN_IMAGE_BYTES = 8192  # Past its header, which is alike in all files of one encoder.
_FIRST_USER = re.compile(rb'user(?:(?<="user)"|(?<=\n\x04user))')  # In JSON, or typed.


def conversation_key(body: bytes) -> int:
    """Equal for the turns of one conversation, whose first user message stays the same.

    It is 0 for a request so small that any worker renders it as quickly.
    """
    if len(body) < _SMALL_BYTES:
        return 0
    found = _FIRST_USER.search(body, 0, _HEAD_BYTES)
    start = found.end() if found else 0
    sample = body[start : start + _SAMPLE_BYTES]
    if (image := body.find(b"base64", start, start + _SMALL_BYTES)) >= 0:
        sample += body[image + _INTO_AN_IMAGE_BYTES : image + _INTO_AN_IMAGE_BYTES + _SAMPLE_BYTES]
    return zlib.crc32(sample)
