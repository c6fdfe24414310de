"""A twin of the stock renderer that runs its stages inline, and calls the other fast paths."""

import copy
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from vllm.renderers import BaseRenderer, TokenizeParams

from ...core.requests import Json
from ..run import CURRENT, StepAside
from .image_layout import ImageLayout
from .packed import as_list
from .tokenizer import FastTokenizer


class _Fast(BaseRenderer):
    """Goes in front of the model's own renderer class."""

    fast_tokenizer: FastTokenizer | None
    layout: ImageLayout | None

    async def render_chat_async(self, *args: Any, **kwargs: Any) -> Any:
        if CURRENT.get().may_wait:  # Only the asynchronous way can wait for a download.
            return await super().render_chat_async(*args, **kwargs)
        return self.render_chat(*args, **kwargs)

    async def render_cmpl_async(self, *args: Any, **kwargs: Any) -> Any:
        return self.render_cmpl(*args, **kwargs)

    def _tokenize_prompt(self, prompt: Json, params: TokenizeParams) -> Json:
        run, start = CURRENT.get(), perf_counter()
        try:
            if self.fast_tokenizer and "tokenizer" in run.paths:
                try:
                    ids = self.fast_tokenizer.encode(prompt["prompt"], params, run.report)
                except StepAside as reason:
                    run.stepped_aside("tokenizer", str(reason))
                else:
                    run.used("tokenizer")
                    packed = "reply" in run.paths and not self.model_config.is_encoder_decoder
                    return {"prompt_token_ids": ids if packed else as_list(ids), **prompt}
            return super()._tokenize_prompt(prompt, params)
        finally:
            run.report.seconds["tokenize"] = perf_counter() - start

    def _process_multimodal(self, prompt: Any, media: Json, **kwargs: Any) -> Any:
        run, start = CURRENT.get(), perf_counter()
        prompt = as_list(prompt)
        try:
            if self.layout and "image_layout" in run.paths:
                return self.layout.process(run, prompt, media, **kwargs)
            return super()._process_multimodal(prompt, media, **kwargs)
        finally:
            run.report.seconds["media"] = perf_counter() - start


def fast_twin(
    stock: BaseRenderer, tokenizer: FastTokenizer | None, layout: ImageLayout | None
) -> BaseRenderer:
    """Shares the stock renderer's tokenizer, processor and caches, and leaves it as it is."""
    twin = copy.copy(stock)
    twin.__class__ = type(f"Fast{type(stock).__name__}", (_Fast, type(stock)), {})
    twin.fast_tokenizer, twin.layout = tokenizer, layout
    # vLLM binds these to its thread pools, where they would not find the current run.
    twin._tokenize_text_prompt_async = partial(_inline, twin._tokenize_text_prompt)
    twin._process_multimodal_async = partial(_inline, twin._process_multimodal)
    return twin


async def _inline(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
