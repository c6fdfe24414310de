"""The tokenize stage: from a text prompt to one with token IDs, within the request's limits."""

from time import perf_counter
from typing import TYPE_CHECKING

from vllm.renderers import BaseRenderer, TokenizeParams

from ...core.requests import Json
from ..upstream.encoders.tokenizers import tokenizes_plainly
from .memory.conversation_cache import CachedConversation
from .run import Run

if TYPE_CHECKING:
    from .fast.tokens.text_tokenizer import TextTokenizer

FOLLOWS = {
    "inline": [
        "vllm.renderers.base:BaseRenderer.tokenize_prompts_async",
        "vllm.renderers.base:BaseRenderer.tokenize_prompt",
        "vllm.renderers.base:BaseRenderer.tokenize_prompt_async",
        "vllm.renderers.base:BaseRenderer._tokenize_singleton_prompt",
        "vllm.renderers.base:BaseRenderer._tokenize_singleton_prompt_async",
    ],
}


class Tokenizer:
    def __init__(self, renderer: BaseRenderer, texts: "TextTokenizer | None") -> None:
        self._renderer, self._fast = renderer, None
        if texts and tokenizes_plainly(renderer):
            from .fast.tokens.tokenizer import FastTokenizer

            self._fast = FastTokenizer(renderer, texts)

    def tokenize(
        self, prompt: Json, params: TokenizeParams, cached: CachedConversation, run: Run
    ) -> Json:
        """The prompt's text may be a list of pieces."""
        start, text = perf_counter(), prompt.get("prompt")
        if type(text) in (str, list) and "prompt_token_ids" not in prompt:
            fields = None
            if self._fast:
                fields = run.attempt("tokenizer", self._fast.encode, text, params, cached, run)
            if fields is None:
                prompt["prompt"] = "".join(text) if type(text) is list else text
            else:
                prompt.update(fields, prompt="")  # No reply holds the text.
        # vLLM only truncates, pads and checks a prompt that already has its IDs.
        prompt = self._renderer.tokenize_prompt(prompt, params)
        run.report.seconds["tokenize"] = perf_counter() - start
        return prompt
