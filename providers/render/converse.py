"""The converse stage: from a chat's messages to the turns that a template sees, and their media."""

from typing import TYPE_CHECKING

from vllm.renderers import BaseRenderer

from ..upstream.conversation import Conversation, has_two_steps, read_messages
from ..upstream.paused_call import PromptSpec
from .parsed import Parsed
from .run import Run

if TYPE_CHECKING:
    from .fast.known_turns import KnownTurns


class Converser:
    def __init__(self, renderer: BaseRenderer, fast: "KnownTurns | None") -> None:
        self._renderer, self._fast = renderer, fast
        self._has_two_steps = has_two_steps(renderer)

    async def converse(self, spec: PromptSpec, parsed: Parsed, run: Run) -> Conversation | None:
        """None for a completion, and for a model whose renderer reads the messages itself."""
        if spec.chat_params is None or not self._has_two_steps:
            return None
        if self._fast and parsed.known_messages:
            arguments = parsed.known_messages, spec.chat_params, run
            if conversation := run.attempt("history", self._fast.converse, *arguments):
                return conversation
            run.media.image_files.clear()
        return await read_messages(self._renderer, spec.inputs, spec.chat_params, parsed.may_wait)
