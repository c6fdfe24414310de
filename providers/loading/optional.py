"""Parts that a server can do without, if the installed vLLM no longer has what they need."""

import logging
from collections.abc import Callable
from typing import TypeVar

from ...core.errors import Reason, RequestError, explain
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
