"""The template stage: from a conversation, or a completion's prompts, to vLLM's text prompts."""

from typing import TYPE_CHECKING

from vllm.renderers import BaseRenderer

from ...core.requests import Json
from ..upstream.conversation import Conversation, apply_template
from ..upstream.paused_call import PromptSpec
from .parsed import Parsed
from .run import Run

if TYPE_CHECKING:
    from .fast.template import DirectTemplate


class Templater:
    def __init__(self, renderer: BaseRenderer, fast: "DirectTemplate | None") -> None:
        self._renderer, self._fast = renderer, fast

    async def apply(
        self, spec: PromptSpec, conversation: Conversation | None, parsed: Parsed, run: Run
    ) -> list[Json]:
        """A prompt may hold IDs in place of text: a client's own, or those of a model's encoder."""
        renderer, params = self._renderer, spec.chat_params
        if params is None:
            return renderer.render_prompts(spec.inputs)
        if conversation is None:
            if parsed.may_wait:
                return [(await renderer.render_messages_async(spec.inputs, params))[1]]
            return [renderer.render_messages(spec.inputs, params)[1]]
        text = None
        if self._fast:
            text = run.attempt("template", self._fast.render, conversation.turns, params)
        if text is None:
            text = apply_template(renderer, conversation.turns, params)
        return [conversation.as_prompt(text)]
