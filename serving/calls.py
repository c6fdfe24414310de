"""What surrounds every call on either transport: its ID, key, metrics, log line and span."""

import asyncio
import logging
import random
import re
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from prometheus_client import Counter, Gauge, Histogram

from ..core.errors import Reason, RequestError
from ..core.faults import internal_error
from ..core.settings import ServerSettings
from .access import check_api_key
from .budget import Budget, Holding
from .stalls import Patience, Stalls

if TYPE_CHECKING:
    from .traces import Traces

log = logging.getLogger(__name__)
T = TypeVar("T")
E = TypeVar("E", bound=BaseException)

SECONDS_BUCKETS = (5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_HELD_BYTES = Gauge("tokenside_queue_bytes", "Bytes of the requests and replies that are held")
_PLAIN_ID = re.compile(r"[!-~]{1,128}")
_PLAIN_HEADER = re.compile(r"[ -~]{1,512}")


class Call(msgspec.Struct):
    method: str
    headers: Mapping[str, str]
    given_id: str | None
    """The caller's `x-request-id`, if it is fit to repeat in a header or a log."""
    id: str
    start: float
    holding: Holding
    deadline: float | None = None
    """On the clock of `time.monotonic`."""
    model: str = ""
    facts: dict[str, str | int | float] = {}
    """Goes into the log line and the span, so never a prompt's text."""
    span: Any = None
    """The call's trace span, once it has been begun for other servers to continue."""
    late_error: RequestError | None = None
    """An error that the client was told of inside a stream that had already begun."""
    is_keyless: bool = False

    def adopt_id(self, given: object) -> None:
        """Takes an ID from the request's body, unless a header gave one."""
        if self.given_id is None and type(given) is str and _PLAIN_ID.fullmatch(given):
            self.id = given


class Calls:
    def __init__(self, service: str, settings: ServerSettings, by_model: bool) -> None:
        self._settings, self._by_model, self._series = settings, by_model, _call_series(by_model)
        self.traces: Traces | None = None
        if settings.otlp_traces_endpoint:
            from . import traces

            self.traces = traces.Traces(service, settings.otlp_traces_endpoint)
        self.ready = False
        self.start_delay = "Wait for its health check."
        """What a caller is told, after the fact that the server is still starting."""
        self.budget = Budget(settings.budget_bytes)
        self.stalls = Stalls(self.budget, settings.client_timeout)
        _HELD_BYTES.set_function(lambda: self.budget.held)

    def begin(self, method: str, headers: Mapping[str, str]) -> Call:
        given = headers.get("x-request-id")
        if given and not _PLAIN_ID.fullmatch(given):
            given = None
        call_id = given or f"{random.getrandbits(64):016x}"
        return Call(method, headers, given or None, call_id, monotonic(), Holding(self.budget))

    def begin_keyless(self) -> Call:
        """Such a call is not counted. It holds nothing of the budget, which may well be full."""
        return Call("", {}, None, "", monotonic(), Holding(Budget(0)), is_keyless=True)

    def admit(self, headers: Mapping[str, str]) -> None:
        if self._settings.api_key:
            check_api_key(self._settings.api_key, headers)
        if not self.ready:
            message = f"The server is still starting. {self.start_delay}"
            raise RequestError(message, None, Reason.NOT_READY)

    def onward_headers(self, call: Call) -> dict[str, str]:
        """Headers that carry the call's ID and trace into the calls that it makes to others."""
        if self.traces:
            call.span = call.span or self.traces.begin(*_beginning_of(call))
            return {"x-request-id": call.id, **self.traces.headers_within(call.span)}
        given = {name: call.headers.get(name, "") for name in ("traceparent", "tracestate")}
        trace = {name: value for name, value in given.items() if _PLAIN_HEADER.fullmatch(value)}
        return {"x-request-id": call.id, **trace}

    async def unless_stalled(
        self,
        moving: Awaitable[T],
        patience: Patience,
        size: int | None = 0,
        is_keyless: bool = False,
    ) -> T:
        """Waits for a client to send or read. Raises `RequestError` if it is dropped."""
        task, dropped = asyncio.current_task(), list[RequestError]()
        assert task

        def drop(why: RequestError) -> None:
            dropped.append(why)
            task.cancel()

        transfer = self.stalls.begin(drop, size, patience, is_keyless)
        try:
            return await moving
        except asyncio.CancelledError:
            if dropped and not task.uncancel():
                # Left in the list, it would make a cycle with its frames, which hold a body.
                raise dropped.pop() from None
            raise
        finally:
            self.stalls.end(transfer)

    def cancelled(self, call: Call, cause: BaseException) -> None:
        """Ends a call whose client has left, or whose deadline has passed."""
        drop_frames(cause)
        call.holding.resize(0)
        expired = call.deadline is not None and monotonic() > call.deadline - 0.01
        self.end(call, "DEADLINE_EXCEEDED" if expired else "CANCELLED")

    def fail(self, call: Call, error: Exception) -> RequestError:
        """Ends a call that raised, and gives the error to send."""
        refusal = error if isinstance(error, RequestError) else internal_error(error, call.id)
        drop_frames(error)
        call.holding.resize(0)
        call.facts["reason"] = refusal.reason.name
        self.end(call, refusal.reason.code)
        return refusal

    def end(self, call: Call, code: str = "OK") -> None:
        seconds = monotonic() - call.start
        count, histogram = self._series(call.method, code, call.model)
        count.inc()
        histogram.observe(seconds)
        if self.traces or self._settings.access_log:
            facts = {"request_id": call.id, "code": code, **call.facts}
            if self._by_model:
                facts["model"] = call.model
            if self.traces:
                span = call.span or self.traces.begin(*_beginning_of(call))
                self.traces.end(span, facts, code != "OK")
            if self._settings.access_log:
                log.info(call.method, extra={"fields": facts | {"ms": round(seconds * 1e3, 2)}})


def drop_frames(error: E) -> E:
    """Frees a call's body at once.

    The frames of an exception hold the body, and the exception is often in a cycle: with its task,
    or with a future in one of those frames. Python would free that only in some later collection.
    """
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error


def _beginning_of(call: Call) -> tuple[str, Mapping[str, str], float]:
    return call.method, call.headers, monotonic() - call.start


def _call_series(by_model: bool) -> Callable[[str, str, str], tuple[Counter, Histogram]]:
    more = ["model"] * by_model
    requests = Counter("tokenside_requests", "Finished calls", ["method", "code", *more])
    seconds = Histogram(
        "tokenside_request_seconds",
        "Time from arrival to reply",
        ["method", *more],
        buckets=SECONDS_BUCKETS,
    )

    @cache
    def series(method: str, code: str, model: str) -> tuple[Counter, Histogram]:
        own = [model] * by_model
        return requests.labels(method, code, *own), seconds.labels(method, *own)

    return series
