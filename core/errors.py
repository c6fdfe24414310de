"""Errors that reach a caller or an operator."""

from enum import Enum

MALFORMED = "Bad Request"
"""vLLM's error type for a body that does not fit its schema."""
_MESSAGE_BYTES = 600  # gRPC trailers hold 8 KB, and carry a message twice, once percent-encoded.
_FIELD_BYTES = 100


class Reason(Enum):
    """Why a request failed. The name goes into `ErrorInfo.reason`."""

    INVALID_REQUEST = "INVALID_ARGUMENT", 400
    UNRENDERABLE = "INVALID_ARGUMENT", 400
    LIMIT_EXCEEDED = "INVALID_ARGUMENT", 400
    MEDIA_REFUSED = "INVALID_ARGUMENT", 400
    MEDIA_FETCH_FAILED = "FAILED_PRECONDITION", 422
    MODEL_NOT_FOUND = "NOT_FOUND", 404
    ROUTE_NOT_FOUND = "UNIMPLEMENTED", 404
    UNSUPPORTED_VLLM = "UNIMPLEMENTED", 501
    BAD_API_KEY = "UNAUTHENTICATED", 401
    BODY_TOO_LARGE = "RESOURCE_EXHAUSTED", 413
    OVERLOADED = "RESOURCE_EXHAUSTED", 429
    RENDER_TIMEOUT = "DEADLINE_EXCEEDED", 504
    CLIENT_STALLED = "DEADLINE_EXCEEDED", 408
    NOT_READY = "UNAVAILABLE", 503
    WORKER_LOST = "UNAVAILABLE", 503
    FINGERPRINT_MISMATCH = "FAILED_PRECONDITION", 500
    DUPLICATE_ID = "ALREADY_EXISTS", 409
    UNKNOWN_ID = "NOT_FOUND", 404
    ENGINE_FAILED = "UNAVAILABLE", 503
    ENGINE_BUSY = "UNAVAILABLE", 503
    SERVICE_DOWN = "UNAVAILABLE", 503
    INTERNAL = "INTERNAL", 500

    code: str
    status: int

    def __new__(cls, code: str, status: int) -> "Reason":
        reason = object.__new__(cls)
        reason._value_ = len(cls.__members__)  # Equal values would make the reasons aliases.
        reason.code, reason.status = code, status
        return reason


class RequestError(Exception):
    """One request failed, and the server goes on.

    `status` and `kind` override the HTTP status and error type, to repeat those of vLLM.
    """

    def __init__(
        self,
        message: str,
        field: str | None = None,
        reason: Reason = Reason.INVALID_REQUEST,
        *,
        status: int | None = None,
        kind: str | None = None,
    ) -> None:
        self.message = shorten(message, _MESSAGE_BYTES)
        self.field = field and shorten(field, _FIELD_BYTES)
        self.reason = reason
        self.status = status or reason.status
        self.kind = kind
        super().__init__(self.message)


class FatalError(Exception):
    """The command cannot start or go on. Its message is printed with no traceback."""


def failed_start(model: str, step: str, why: str) -> FatalError:
    return FatalError(f"could not start on {model}, while {step}:\n{why}")


def explain(error: BaseException) -> str:
    """What went wrong at start, in one line."""
    lines = [line.strip() for line in str(error).splitlines()]
    text = " ".join(line for line in lines if line and "errors.pydantic.dev" not in line)
    text = text.partition(" [type=")[0]  # pydantic goes on to quote the whole configuration.
    return shorten(
        text if isinstance(error, FatalError) else f"{type(error).__name__}: {text}", 700
    )


def explain_start(error: BaseException) -> str:
    """As `explain`, with a second line if there is a known way out."""
    if "gated repo" in str(error):
        return f"{explain(error)}\nThe model is gated. Set HF_TOKEN to a token that has access."
    if "Invalid repository ID" in str(error):
        return f"{explain(error)}\nIf the model is private or gated, set HF_TOKEN."
    return explain(error)


def shorten(text: str, size: int) -> str:
    """At most about `size` bytes of valid UTF-8. The end stays: it often gives the way out."""
    data = text.encode(errors="backslashreplace")
    if len(data) > size:
        data = data[: size * 2 // 3] + b" [...] " + data[-size // 3 :]
    return data.decode(errors="ignore")


def printable(text: str) -> str:
    """`text` with control characters escaped, so that it cannot act on a terminal or a log."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
