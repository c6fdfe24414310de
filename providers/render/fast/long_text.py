"""Tokenizes a text of many megabytes in parts. Whole, it would take 30 times its size."""

import re
from collections.abc import Callable
from itertools import islice, pairwise

from ....core.limits import past_limit
from ....core.settings import MIB, Limits

_PART_CHARS = 1 << 18
_WORD_END = re.compile(r"(?<=[^\W_])\W")
_CHECKED_CHARS = 2048
_MOST_TRIES = 16
_UNCUT_TEXT_FOR_SLOW_TEXT = 8


def encode_in_parts(text: str, encode: Callable[[str], bytes], limits: Limits) -> bytes:
    """Gives what `encode` would. Raises, before most of the work, if too much cannot be cut."""
    cuts, uncut = [0], 0
    for near in range(_PART_CHARS, len(text), _PART_CHARS):
        ends = islice(_WORD_END.finditer(text, near, near + _PART_CHARS // 4), _MOST_TRIES)
        if end := next((one for one in ends if _changes_no_token(text, one.start(), encode)), None):
            cuts.append(end.start())
            continue
        uncut += _PART_CHARS  # One endless word takes most of a second for each megabyte.
        if uncut > (most := int(_UNCUT_TEXT_FOR_SLOW_TEXT * limits.max_slow_text_mb * MIB)):
            what = f"The text to count has over {most} characters with no end of a word"
            raise past_limit(what, "--max-slow-text-mb")
    return b"".join([encode(text[start:end]) for start, end in pairwise([*cuts, len(text)])])


def _changes_no_token(text: str, cut: int, encode: Callable[[str], bytes]) -> bool:
    """A cut after a word can do so only nearby: through a merge, a prefix or an added token."""
    before, after = text[cut - _CHECKED_CHARS : cut], text[cut : cut + _CHECKED_CHARS]
    return encode(before) + encode(after) == encode(before + after)
