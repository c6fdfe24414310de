"""Parts that a server can do without, if the installed vLLM no longer has what they need."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ...core.errors import FatalError, Reason, RequestError, explain
from ...core.fast_paths import StepAside
from ..upstream.version import INSTALLED

log = logging.getLogger(__name__)
T = TypeVar("T")


def if_possible(what: str, build: Callable[[], T]) -> T | None:
    """`build` does its own importing. If it fails, this warns and gives None."""
    try:
        return build()
    except Exception as error:
        log.warning("Going on without %s: %s", what, cannot_build(error))
        return None


@contextmanager
def needed_for(flag: str) -> Iterator[None]:
    """Goes around the imports and the work that a flag needs. If they fail, the start stops."""
    try:
        yield
    except Exception as error:
        raise FatalError(f"{flag} cannot be honoured: {cannot_build(error)}") from None


def unavailable(what: str) -> RequestError:
    return RequestError(
        f"{what} cannot be had on vLLM {INSTALLED}; the server's log has the reason. "
        "Use a tested version of vLLM.",
        reason=Reason.UNSUPPORTED_VLLM,
    )


def cannot_build(error: Exception) -> str:
    if isinstance(error, StepAside):
        return str(error)
    log.debug("A part could not be built", exc_info=error)
    return f"it cannot be built on vLLM {INSTALLED} ({explain(error)})"
