"""Guesses from a request's bytes whether remembering it pays. A wrong guess only costs time."""

import re

from .....core.settings import MIB
from .inline_images import ShortBody
from .split import Split

SMALL_BYTES = 2048
_MOST_IMAGE_BYTES, _MOST_DOCUMENT_BYTES = 3 * MIB // 2, MIB
_UNESCAPED_QUOTE = re.compile(rb'"(?<!\\")')


def is_worth_keeping(body: ShortBody) -> bool:
    """A short chat costs less to render than to remember.

    Remembering a first turn with a photo or two, or with one document, adds a tenth or more to its
    cost, and pays only if the chat goes on.
    """
    text = body.text
    if body.files and (b'"assistant"' in text or body.sent_bytes > _MOST_IMAGE_BYTES):
        return True
    return len(text) >= SMALL_BYTES and not _is_a_first_turn_with_one_document(text)


def is_split_worth_keeping(split: Split) -> bool:
    """The same for a request in any form, with no inline files and no messages skipped."""
    begin, end = split.spans[-1]
    last_bytes = end - begin
    other_bytes = begin - split.start + len(split.settings) + len(split.system)
    has_tools = split.tools not in (b"", b"null", b"[]")
    if has_tools or other_bytes >= SMALL_BYTES or last_bytes > _MOST_DOCUMENT_BYTES:
        return True
    return len(split.spans) > 2 and other_bytes + last_bytes >= SMALL_BYTES


def _is_a_first_turn_with_one_document(text: bytes) -> bool:
    """Only its last message is long. A long system prompt, by contrast, will come again."""
    if len(text) > _MOST_DOCUMENT_BYTES:
        return False
    tail_start = max(len(text) - SMALL_BYTES, SMALL_BYTES)
    tail = text[tail_start:]
    ends = text[:SMALL_BYTES] + tail
    if b'"assistant"' in ends or b'"tools"' in ends or b'"content"' in tail:
        return False
    return not _UNESCAPED_QUOTE.search(text, SMALL_BYTES, tail_start)
