"""Faults in Tokenside's own code: they are logged, and never blamed on the request."""

import logging
import traceback

from .errors import Reason, RequestError

log = logging.getLogger(__name__)


def internal_error(error: BaseException, request_id: str) -> RequestError:
    """Logs an exception that nothing expected, and gives the error to send for it."""
    if isinstance(error, MemoryError):
        return RequestError("The server ran out of memory.", None, Reason.OVERLOADED)
    log_fault("A call failed", error, request_id)
    return RequestError(f"Tokenside failed; see its log for {request_id}.", None, Reason.INTERNAL)


def log_fault(what: str, error: BaseException, request_id: str) -> None:
    """An exception's message may quote the prompt, so only the debug level shows it."""
    if log.isEnabledFor(logging.DEBUG):
        trace = "".join(traceback.format_exception(error))
    else:
        trace = without_messages(error)
    log.error(what, extra={"fields": {"request_id": request_id}, "traceback": trace.rstrip()})


def without_messages(error: BaseException) -> str:
    """Its traceback."""
    return "Which caused:\n".join(map(_frames_and_type, reversed(causes(error))))


def causes(error: BaseException) -> list[BaseException]:
    """The exception, then the one that it was raised `from`, and so on."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    return chain


def _frames_and_type(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{type(error).__name__}\n"
