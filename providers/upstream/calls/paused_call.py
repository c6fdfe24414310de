"""Runs one of vLLM's serving calls up to the point where it asks its renderer for a prompt.

vLLM checks a request, has it rendered, and then works out its sampling settings, all in one
coroutine. Pausing that coroutine lets the pipeline run its stages in plain order, with no callback.
"""

import copy
import types
from collections.abc import Coroutine, Generator
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.inputs import tokens_input
from vllm.multimodal.media.connector import merge_media_io_kwargs
from vllm.renderers import BaseRenderer, ChatParams, TokenizeParams

from ....core.fast_paths import StepAside
from ....core.packed_ids import pack
from ....core.requests import Json
from ....core.results import Rendered
from ..version import at_least
from .mistral_parser import lighten_parser

FOLLOWS = {
    "inline": [
        "vllm.renderers.base:BaseRenderer.render_chat_async",
        "vllm.renderers.base:BaseRenderer.render_cmpl_async",
        "vllm.renderers.base:BaseRenderer._apply_chat_media_io_kwargs",
        "vllm.renderers.base:BaseRenderer._apply_prompt_media_io_kwargs",
        "vllm.renderers.base:BaseRenderer._apply_prompt_extras",
        "vllm.renderers.online_renderer:OnlineRenderer.preprocess_chat",
        "vllm.renderers.online_renderer:OnlineRenderer.preprocess_cmpl",
        "vllm.entrypoints.scale_out.render.serving:ServingRender.render_chat_request",
        "vllm.entrypoints.scale_out.render.serving:ServingRender.render_responses_request",
    ],
}

T = TypeVar("T")
_MERGES_MEDIA_DEFAULTS_LATE = at_least(0, 35)
_STAGES_THAT_ARE_REPLACED = (
    "render_chat_async",
    "render_cmpl_async",
    "render_prompts_async",
    "tokenize_prompts_async",
    "process_for_engine_async",
)


@dataclass(frozen=True, slots=True)
class PromptSpec:
    """What vLLM asks its renderer for."""

    inputs: list[Any]
    """A chat's messages, or a completion's prompts."""
    chat_params: ChatParams | None
    """None for a completion."""
    tokenize_params: TokenizeParams
    extras: Json
    """Keys to add to each prompt once it has tokens, such as the media options."""

    def without_limit(self) -> "PromptSpec":
        """`--max-tokenize-tokens` binds a prompt only before its placeholders are expanded."""
        return replace(self, tokenize_params=replace(self.tokenize_params, max_total_tokens=None))

    def __await__(self) -> Generator["PromptSpec", list[Json], list[Json]]:
        return (yield self)


class PausedCall(Generic[T]):
    """`call` must run on a `pausing` copy of `ServingRender`."""

    _result: T

    def __init__(self, call: Coroutine[Any, Any, T]) -> None:
        self._call = call
        self._paused = False

    async def until_prompt_is_needed(self) -> PromptSpec | None:
        """None if vLLM needs no renderer: for Harmony, or for IDs that the request brought."""
        return await self._advance(None)

    async def finish(self, engine_inputs: list[Json]) -> T:
        if self._paused and await self._advance(engine_inputs):
            raise RuntimeError("vLLM asked for a second prompt in one call")
        return self._result

    @types.coroutine
    def _advance(self, value: Any) -> Generator[Any, Any, PromptSpec | None]:
        """Acts as `await` does, but returns when the call awaits a `PromptSpec`."""
        resume: Any = self._call.send
        while True:
            try:
                awaited = resume(value)
            except StopIteration as end:
                self._paused, self._result = False, end.value
                return None
            if isinstance(awaited, PromptSpec):
                self._paused = True
                return awaited
            try:
                resume, value = self._call.send, (yield awaited)
            except BaseException as error:  # Such as a cancellation.
                resume, value = self._call.throw, error


class TokensCall(PausedCall[list[Rendered]]):
    """For `tokenize_whole`. vLLM gets one token in the prompt's place, or it would check each."""

    async def finish(self, engine_inputs: list[Json]) -> list[Rendered]:
        own_result = await super().finish([tokens_input([0])])
        ours = [Rendered(pack(one["prompt_token_ids"]), None, None) for one in engine_inputs]
        return ours or own_result


def pausing(stock: ServingRender) -> ServingRender:
    """A copy whose renderer pauses the call in place of rendering. `stock` stays as it is."""
    renderer = stock.online_renderer.renderer
    for name in _STAGES_THAT_ARE_REPLACED:
        if getattr(type(renderer), name) is not getattr(BaseRenderer, name):
            raise StepAside("the model's renderer has its own order of stages")
    media_config = renderer.model_config.multimodal_config
    media_defaults = media_config and media_config.media_io_kwargs

    async def ask_for_chat(
        conversations: list[list[Json]],
        chat_params: ChatParams,
        tokenize_params: TokenizeParams,
        *,
        prompt_extras: Json,
        skip_mm_cache: bool,
    ) -> tuple[list[list[Json]], list[Json]]:
        (messages,) = conversations
        if media_defaults and _MERGES_MEDIA_DEFAULTS_LATE:
            merged = merge_media_io_kwargs(media_defaults, chat_params.media_io_kwargs)
            chat_params = replace(chat_params, media_io_kwargs=merged)
        extras = prompt_extras | {"media_io_kwargs": chat_params.media_io_kwargs or {}}
        # The render routes make no use of the parsed conversation, so they get an empty one.
        return [[]], await PromptSpec(messages, chat_params, tokenize_params, extras)

    async def ask_for_completion(
        prompts: list[Any],
        tokenize_params: TokenizeParams,
        *,
        prompt_extras: Json,
        skip_mm_cache: bool,
    ) -> list[Json]:
        return await PromptSpec(prompts, None, tokenize_params, prompt_extras)

    serving = copy.copy(stock)
    serving.online_renderer = copy.copy(stock.online_renderer)
    serving.online_renderer.renderer = copy.copy(renderer)
    serving.online_renderer.renderer.render_chat_async = ask_for_chat
    serving.online_renderer.renderer.render_cmpl_async = ask_for_completion
    lighten_parser(serving.online_renderer)
    return serving
