"""The tokenize stage: from a text prompt to one with token IDs, within the request's limits."""

from time import perf_counter
from typing import TYPE_CHECKING

from vllm.renderers import BaseRenderer, TokenizeParams

from ...core.requests import Json
from .run import Run

if TYPE_CHECKING:
    from .fast.tokenizer import FastTokenizer


class Tokenizer:
    def __init__(self, renderer: BaseRenderer, fast: "FastTokenizer | None") -> None:
        self._renderer, self._fast = renderer, fast

    def tokenize(self, prompt: Json, params: TokenizeParams, run: Run) -> Json:
        start = perf_counter()
        if self._fast and type(prompt.get("prompt")) is str and "prompt_token_ids" not in prompt:
            trimmed = params.apply_pre_tokenization(self._renderer.tokenizer, dict(prompt))
            ids = run.attempt("tokenizer", self._fast.encode, trimmed["prompt"], params, run.report)
            if ids is not None:
                prompt = trimmed | {"prompt_token_ids": ids}
        # vLLM only truncates, pads and checks a prompt that already has its IDs.
        prompt = self._renderer.tokenize_prompt(prompt, params)
        run.report.seconds["tokenize"] = perf_counter() - start
        return prompt
