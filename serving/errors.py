"""The one place where an error becomes a gRPC status or an HTTP reply."""

from http import HTTPStatus
from typing import Any, NoReturn

import grpc
from aiohttp import web
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from ..core.errors import RequestError, printable
from ..core.json_text import write

DOMAIN = "tokenside"
Context = grpc.aio.ServicerContext[Any, Any]


async def abort(context: Context, error: RequestError, request_id: str) -> NoReturn:
    code = grpc.StatusCode[error.reason.code]
    message = error.message
    field = printable(error.field or "").removeprefix("body.")
    if field and field.partition(".")[0] not in message:
        message = f"{field}: {message}"
    # Control characters and non-ASCII text grow threefold and more in a header.
    message = printable(message).encode()[:900].decode(errors="ignore")
    metadata = {"request_id": request_id} | ({"field": field} if field else {})
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=error.reason.name, domain=DOMAIN, metadata=metadata)
    )
    sent = rpc_status.to_status(status)
    await context.abort(sent.code, sent.details, sent.trailing_metadata)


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


def error_response(error: RequestError) -> web.Response:
    headers = {"Retry-After": "1"} if error.status in (429, 503) else None
    return web.Response(
        body=error_json(error),
        status=error.status,
        headers=headers,
        content_type="application/json",
    )
