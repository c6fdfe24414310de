"""How each API tells of an error: in a whole reply, and in a stream."""

from typing import NamedTuple

from ..core.errors import RequestError
from ..core.json_text import write
from ..serving.errors import ErrorShape, anthropic_error_json, error_json


class Api(NamedTuple):
    error_body: ErrorShape
    error_events: ErrorShape
    """The end of a stream that has begun."""


def _openai_events(error: RequestError) -> bytes:
    return b"data: %s\n\ndata: [DONE]\n\n" % error_json(error)


def _anthropic_event(error: RequestError) -> bytes:
    return b"event: error\ndata: %s\n\n" % anthropic_error_json(error)


def _responses_event(error: RequestError) -> bytes:
    details = {"code": error.reason.name.lower(), "message": error.message, "param": error.field}
    # The API has these at the top. OpenAI's clients raise only if they are under `error`.
    return b"event: error\ndata: %s\n\n" % write({"type": "error", **details, "error": details})


APIS = {
    "chat": Api(error_json, _openai_events),
    "completion": Api(error_json, _openai_events),
    "messages": Api(anthropic_error_json, _anthropic_event),
    "responses": Api(error_json, _responses_event),
}
