"""The one place where an error becomes a gRPC status or an HTTP reply."""

from collections.abc import Callable
from http import HTTPStatus

import grpc
from aiohttp import web
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from ..core.errors import RequestError, printable
from ..core.json_text import write

DOMAIN = "tokenside"
ErrorShape = Callable[[RequestError], bytes]
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def grpc_status(error: RequestError, request_id: str) -> grpc.Status:
    code = grpc.StatusCode[error.reason.code]
    message = error.message
    field = printable(error.field or "").removeprefix("body.")
    if field and field.partition(".")[0] not in message:
        message = f"{field}: {message}"
    # Control characters and non-ASCII text grow threefold and more in a header.
    message = printable(message).encode()[:900].decode(errors="ignore")
    metadata = {"request_id": request_id} | ({"field": field} if field else {})
    if error.kind:  # So that a gateway can repeat vLLM's HTTP reply.
        metadata |= {"http_status": str(error.status), "error_type": error.kind}
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=error.reason.name, domain=DOMAIN, metadata=metadata)
    )
    return rpc_status.to_status(status)


def error_json(error: RequestError) -> bytes:
    """vLLM's error shape, which is OpenAI's."""
    kind = error.kind or HTTPStatus(error.status).phrase.replace(" ", "").removesuffix("Error")
    details = {
        "message": error.message,
        "type": error.kind or f"{kind}Error",
        "param": error.field,
        "code": error.status,
    }
    return write({"error": details})


def anthropic_error_json(error: RequestError) -> bytes:
    other = "api_error" if error.status >= 500 else "invalid_request_error"
    details = {"type": _ANTHROPIC_TYPES.get(error.status, other), "message": error.message}
    return write({"type": "error", "error": details})


def error_response(error: RequestError, as_json: ErrorShape = error_json) -> web.Response:
    headers = {"Retry-After": "1"} if error.status in (429, 503) else None
    return web.Response(
        body=as_json(error),
        status=error.status,
        headers=headers,
        content_type="application/json",
    )
