"""The template stage: from a conversation, or a completion's prompts, to vLLM's text prompts."""

from time import perf_counter
from typing import Protocol

from vllm.renderers.online_renderer import OnlineRenderer

from ...core.requests import Json
from ..upstream.calls.paused_call import PromptSpec
from ..upstream.conversations.conversation import (
    Conversation,
    apply_template,
    has_two_steps,
    with_vision_chunks,
)
from .memory.plain_data import copied
from .parsed import Parsed
from .run import Run

FOLLOWS = {
    "inline": [
        "vllm.renderers.base:BaseRenderer.render_prompt",
        "vllm.renderers.base:BaseRenderer._render_prompt_async",
        "vllm.renderers.base:BaseRenderer.render_prompts",
        "vllm.renderers.base:BaseRenderer.render_prompts_async",
    ],
}


class FastTemplate(Protocol):
    def render(
        self, spec: PromptSpec, conversation: Conversation | None, parsed: Parsed, run: Run
    ) -> Json | None:
        """A prompt whose text is a list of pieces, or which has IDs. None if it does not apply."""


class Templater:
    def __init__(self, online: OnlineRenderer, fast: FastTemplate | None) -> None:
        self._online, self._fast = online, fast
        self._has_two_steps = has_two_steps(online)

    async def apply(
        self, spec: PromptSpec, conversation: Conversation | None, parsed: Parsed, run: Run
    ) -> list[Json]:
        """A prompt may hold IDs in place of text: a client's own, or those of a model's encoder."""
        if spec.chat_params is None:
            return self._online.renderer.render_prompts(spec.inputs)
        start = perf_counter()
        prompt = await self._chat_prompt(spec, conversation, parsed, run)
        if self._has_two_steps:
            prompt = with_vision_chunks(self._online.renderer, prompt)
        run.report.seconds["template"] = perf_counter() - start
        return [prompt]

    async def _chat_prompt(
        self, spec: PromptSpec, conversation: Conversation | None, parsed: Parsed, run: Run
    ) -> Json:
        renderer, params = self._online.renderer, spec.chat_params
        if self._fast and (
            prompt := run.attempt("template", self._fast.render, spec, conversation, parsed, run)
        ):
            return prompt
        if conversation and self._has_two_steps:
            turns = copied(conversation.turns) if parsed.messages else conversation.turns
            return conversation.as_prompt(apply_template(renderer, turns, params))
        messages = parsed.messages_for_vllm(spec)
        if self._online.use_harmony:
            from ..upstream.encoders.harmony import HarmonyCalls

            return {"prompt_token_ids": HarmonyCalls(self._online).whole(spec, messages)}
        run.media.files.clear()  # The renderer reads them all again.
        if parsed.may_wait:
            return (await renderer.render_messages_async(messages, params))[1]
        return renderer.render_messages(messages, params)[1]
