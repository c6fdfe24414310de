"""Part of the `reply` fast path: an HTTP reply prints only the token IDs that are new."""

from ....core.json_text import write_ids
from ..memory.compare import equal_tokens
from ..memory.conversation_cache import Trail

_FEWEST_TOKENS = 2000


class PrintedIds:
    def print(self, ids: bytes, trail: Trail) -> bytes | None:
        """The JSON list. None for one so short that keeping it would cost more."""
        if len(ids) < 4 * _FEWEST_TOKENS:
            return None
        last_ids, last_text = trail.recall(self) or (b"", b"")
        # One token less, so that both rests hold something.
        kept = 4 * (equal_tokens(ids, last_ids) - 1)
        if 2 * kept > len(last_ids):
            end = len(last_text) - len(write_ids(last_ids[kept:])) + 1
            text = b"".join((memoryview(last_text)[:end], memoryview(write_ids(ids[kept:]))[1:]))
        else:
            text = write_ids(ids)
        trail.keep(self, (ids, text), len(ids) + len(text))
        return text
