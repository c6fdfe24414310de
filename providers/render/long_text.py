"""Keeps a text of many megabytes from costing more than its answer needs.

One that is far too long is refused after a part of it. One that is to be counted is tokenized in
parts: whole, it would take 30 times its size.
"""

import re
from collections.abc import Callable
from itertools import islice, pairwise
from math import inf

from vllm.renderers import TokenizeParams

from ...core.errors import RequestError
from ...core.limits import past_limit
from ...core.settings import MIB, Limits
from ..media.connector import RequestMedia

Encode = Callable[[str], bytes]
"""Gives packed IDs, with no special tokens around them."""

_PART_CHARS = 1 << 18
_WORD_END = re.compile(r"(?<=[^\W_])\W")
_CHECKED_CHARS = 2048
_MOST_TRIES = 16
_UNCUT_TEXT_FOR_SLOW_TEXT = 8
_COUNTED_CHARS = 4096
"""Harmony takes time in the square of a word's length."""
_SHORTEST_TO_COUNT_CHARS = 1 << 17
_MOST_SECONDS_A_CHARACTER = 3e-7
_SECONDS_A_SLOW_TOKEN = 3e-6
_FAR_OVER = 1.1
"""A prompt that is less over is left to vLLM, whose refusal gives its length."""
_CHARS_A_TOKEN_WORTH_COUNTING = 6


class PromptEncoder:
    """Encodes the texts of one prompt, and refuses it once they are sure to be too long."""

    def __init__(
        self,
        encode: Encode,
        context: float,
        media: RequestMedia,
        count_limit: float | None,
        may_cut: bool = True,
    ) -> None:
        """`count_limit` is as in `Run`. With `may_cut`, a long text is counted in parts."""
        self._cuts = may_cut and count_limit is not None
        self._encode, self._context, self._media = encode, context, media
        self._count_limit = count_limit
        self._most_tokens = context if self._count_limit is None else self._count_limit
        self._tokens = 0

    def encode(self, text: str) -> bytes:
        self.check(text)
        if not self._cuts or len(text) <= _PART_CHARS:
            ids = self._encode(text)
        else:
            ids = _encode_in_parts(text, self._encode, self._media.limits)
        self._tokens += len(ids) // 4
        return ids

    def made_slowly(self, ids: bytes) -> bytes:
        """Counts IDs that a slow tokenizer has made of a checked text, and gives them back."""
        self._tokens += len(ids) // 4
        self._media.supervisor.expect(len(ids) // 4 * _SECONDS_A_SLOW_TOKEN)
        return ids

    def check(self, text: str) -> None:
        """Call before encoding a text of the prompt in any other way."""
        room = self._most_tokens - self._tokens / _FAR_OVER
        if room < 0:
            raise self._refusal()
        if len(text) > _PART_CHARS:
            self._media.supervisor.expect(len(text) * _MOST_SECONDS_A_CHARACTER)
            is_worth_counting = len(text) > _CHARS_A_TOKEN_WORTH_COUNTING * room
            if is_worth_counting and is_far_over(text, room, self._count):
                raise self._refusal()

    def _count(self, text: str) -> int:
        return len(self._encode(text)) // 4

    def _refusal(self) -> RequestError:
        if self._count_limit is None:
            return past_the_context(self._context)
        return too_long_to_hash(self._count_limit)


def context_of(params: TokenizeParams) -> float:
    """The most tokens that a prompt may have before it is cut or refused."""
    return inf if params.truncate_prompt_tokens is not None else params.max_total_tokens or inf


def is_far_over(text: str, limit: float, count: Callable[[str], int]) -> bool:
    """Counts a long text in parts, to stop early. 30 MB of one letter would take 20 s."""
    if len(text) < max(2 * limit, _SHORTEST_TO_COUNT_CHARS):
        return False
    total = 0
    for start in range(0, len(text), _COUNTED_CHARS):
        # A cut changes the count by a few tokens, so allow for more than that.
        total += count(text[start : start + _COUNTED_CHARS]) - 16
        if total > _FAR_OVER * limit:
            return True
    return False


def past_the_context(context: float) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {context:.0f} tokens, and the prompt has far "
        "more. Send less, or set truncate_prompt_tokens.",
        "input_tokens",
    )


def too_long_to_hash(most_tokens: float) -> RequestError:
    what = f"Block hashes are asked for a prompt of over {most_tokens:.0f} tokens"
    return past_limit(what, "--max-model-len", "options.block_hashes")


def _encode_in_parts(text: str, encode: Encode, limits: Limits) -> bytes:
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


def _changes_no_token(text: str, cut: int, encode: Encode) -> bool:
    """A cut after a word can do so only nearby: through a merge, a prefix or an added token."""
    before, after = text[cut - _CHECKED_CHARS : cut], text[cut : cut + _CHECKED_CHARS]
    return encode(before) + encode(after) == encode(before + after)
