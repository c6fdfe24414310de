"""Tells the stages that a prompt is only being counted, and so may pass the context."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ...core.errors import RequestError
from ...core.limits import past_limit

# The guard of the stock tokenizer is called from inside vLLM, which passes it nothing of ours.
_MOST_TOKENS = ContextVar[float | None]("most_tokens_of_the_count", default=None)


@contextmanager
def counting(most_tokens: float) -> Iterator[None]:
    """`most_tokens` is finite if the count's blocks are to be hashed too."""
    token = _MOST_TOKENS.set(most_tokens)
    try:
        yield
    finally:
        _MOST_TOKENS.reset(token)


def bound_of_the_count() -> float | None:
    """None outside `counting`."""
    return _MOST_TOKENS.get()


def too_long_to_hash(most_tokens: float) -> RequestError:
    what = f"Block hashes are asked for a prompt of over {most_tokens:.0f} tokens"
    return past_limit(what, "--max-model-len", "options.block_hashes")
