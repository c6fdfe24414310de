"""The converse stage: from a chat's messages to the turns that a template sees, and their media."""

from typing import TYPE_CHECKING

from vllm.renderers.online_renderer import OnlineRenderer

from ..upstream.calls.paused_call import PromptSpec
from ..upstream.conversations.conversation import Conversation, has_two_steps, read_messages
from .parsed import Parsed
from .run import Run

if TYPE_CHECKING:
    from .fast.history.known_turns import KnownTurns


class Converser:
    def __init__(self, online: OnlineRenderer, fast: "KnownTurns | None") -> None:
        self._renderer, self._fast = online.renderer, fast
        self._has_two_steps = has_two_steps(online)

    async def converse(self, spec: PromptSpec, parsed: Parsed, run: Run) -> Conversation | None:
        """None for a completion, and where the model's renderer is to read the messages itself."""
        if (params := spec.chat_params) is None:
            return None
        if self._fast and parsed.messages:
            if parsed.may_wait:
                run.stepped_aside("history", "download")
            else:
                with run.attempting("history"):
                    return self._fast.converse(parsed.messages, params, parsed.cached, run)
                run.media.files.clear()
            parsed.cached.keep(self._fast, None, 0)  # An earlier request's images are not charged.
        if not self._has_two_steps:
            return None
        messages = parsed.messages_for_vllm(spec)
        return await read_messages(self._renderer, messages, params, parsed.may_wait)
