"""Typed requests for the start-up check: a tool loop that grows."""

from collections.abc import Iterator

from tokenside.v1 import request_pb2 as pb

from ...core.requests import RenderRequest
from ...core.samples import TEXT
from ...core.settings import Limits
from . import typed


def typed_checks(limits: Limits) -> Iterator[RenderRequest]:
    call = pb.ToolCall(id="call00001", name="weather", arguments='{"days": 3.0}')
    step = [
        pb.Message(role="assistant", tool_calls=[call]),
        pb.Message(role="tool", tool_call_id=call.id, content="Snow"),
    ]
    for steps in range(3):
        chat = pb.Chat(messages=[pb.Message(role="user", content=TEXT), *step * steps])
        attachments: dict[str, bytes] = {}
        body = typed.Chat(chat, attachments, limits)
        yield RenderRequest("chat", body, attachments, payload="none", want_generation=True)
