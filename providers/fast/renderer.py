"""A twin of the stock renderer that runs its stages inline, and calls the other fast paths."""

import copy
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from vllm.renderers import BaseRenderer, ChatParams, TokenizeParams
from vllm.utils.async_utils import make_async

from ...core.requests import Json
from ..run import CURRENT, StepAside
from .history import History
from .image_layout import ImageLayout
from .packed import as_list
from .template import DirectTemplate
from .tokenizer import FastTokenizer


@dataclass(slots=True)
class FastPaths:
    """Those that could be built for this model."""

    tokenizer: FastTokenizer | None = None
    template: DirectTemplate | None = None
    history: History | None = None
    layout: ImageLayout | None = None


class _Fast(BaseRenderer):
    """Goes in front of the model's own renderer class."""

    fast: FastPaths

    async def render_chat_async(self, *args: Any, **kwargs: Any) -> Any:
        if CURRENT.get().may_wait:  # Only the asynchronous way can wait for a download.
            return await super().render_chat_async(*args, **kwargs)
        return self.render_chat(*args, **kwargs)

    async def render_cmpl_async(self, *args: Any, **kwargs: Any) -> Any:
        return self.render_cmpl(*args, **kwargs)

    def render_messages(self, messages: list[Json], params: ChatParams) -> Any:
        run = CURRENT.get()
        if self.fast.history and run.history:
            return self.fast.history.render(self, params, run)
        return super().render_messages(messages, params)

    def _tokenize_prompt(self, prompt: Json, params: TokenizeParams) -> Json:
        run, start = CURRENT.get(), perf_counter()
        try:
            if self.fast.tokenizer and "tokenizer" in run.paths:
                try:
                    ids = self.fast.tokenizer.encode(prompt["prompt"], params, run.report)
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
            if self.fast.layout and "image_layout" in run.paths:
                return self.fast.layout.process(run, prompt, media, **kwargs)
            return super()._process_multimodal(prompt, media, **kwargs)
        finally:
            run.report.seconds["media"] = perf_counter() - start


def fast_twin(stock: BaseRenderer, paths: FastPaths) -> BaseRenderer:
    """Shares the stock renderer's tokenizer, processor and caches, and leaves it as it is."""
    twin = copy.copy(stock)
    twin.__class__ = type(f"Fast{type(stock).__name__}", (_Fast, type(stock)), {})
    twin.fast = paths
    if paths.template:
        twin.tokenizer = paths.template.tokenizer
    # vLLM binds these to the renderer that it is building.
    twin._tokenize_text_prompt_async = make_async(twin._tokenize_text_prompt, twin._executor)
    twin._process_multimodal_async = make_async(twin._process_multimodal, twin._mm_executor)
    return twin
