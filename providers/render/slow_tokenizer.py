"""Guards the stock tokenizer, which takes a microsecond and 250 bytes for each byte of text."""

import copy
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from math import inf
from typing import Any

from transformers import PreTrainedTokenizerBase, PythonBackend
from vllm.renderers import BaseRenderer, TokenizeParams

from ...core.fast_paths import StepAside
from ...core.limits import past_limit
from ...core.packed_ids import pack
from ...core.requests import Json
from ...core.settings import MIB, Limits
from ..media.connector import RequestMedia, current_media
from .long_text import PromptEncoder, is_far_over, past_the_context

_SECONDS_A_CHARACTER = 1e-6
_BYTES_A_TOKEN = 8
_LONG_COUNT_CHARS = 1 << 16
_PROMPTS_WITH_OFFSETS = 2
_REPLACEMENT: ContextVar[Any] = ContextVar("tokenizer", default=None)


@contextmanager
def tokenizing_with(tokenizer: Any) -> Iterator[None]:
    """Inside, a guarded renderer tokenizes prompts with this one. None leaves it its own."""
    before = _REPLACEMENT.set(tokenizer)
    try:
        yield
    finally:
        _REPLACEMENT.reset(before)


def guard_tokenizer(
    renderer: BaseRenderer, limits: Limits, tokenize_limit: int | None, count_limit: float | None
) -> None:
    """Call before the renderer is copied. It replaces an earlier guard. See `Run.count_limit`."""
    tokenizer, context = renderer.tokenizer, renderer.model_config.max_model_len
    most_bytes, most_tokens = _most_bytes(context, limits), max(context, tokenize_limit or 0)
    is_costly = isinstance(tokenizer, PreTrainedTokenizerBase)  # Mistral's own is not.
    # A Python class may make cuts of its own, as Kimi's does, which cuts of ours would move.
    may_cut = not isinstance(tokenizer, PythonBackend)

    def tokenize_unchecked(prompt: Json, params: TokenizeParams) -> Json:
        if (faster := _REPLACEMENT.get()) is not None:
            own = copy.copy(renderer)  # No parser or processor is to get that tokenizer.
            own.tokenizer = faster
            with suppress(StepAside):
                return type(renderer).tokenize_prompt(own, prompt.copy(), params)
        return type(renderer).tokenize_prompt(renderer, prompt, params)

    def encode_as(prompt: Json, text: str, add_special_tokens: bool = False) -> bytes:
        """A renderer may tokenize a text differently if its prompt has media."""
        params = TokenizeParams(max_total_tokens=None, add_special_tokens=add_special_tokens)
        return pack(tokenize_unchecked(prompt | {"prompt": text}, params)["prompt_token_ids"])

    def in_parts(prompt: Json, params: TokenizeParams) -> list[int] | None:
        """None if the tokenizer does more than put its special tokens around a text."""
        encode = partial(encode_as, prompt)
        before, bare, after = encode("a", params.add_special_tokens).partition(encode("a"))
        if not bare:
            return None
        text = params.apply_pre_tokenization(tokenizer, prompt.copy())["prompt"]
        ids = PromptEncoder(encode, inf, current_media(), count_limit).encode(text)
        shared = list(range(tokenizer.max_token_id + 1))  # Or each ID would be an object.
        return list(map(shared.__getitem__, array("I", before + ids + after)))

    def check(prompt: Json, params: TokenizeParams) -> None:
        """Gives the prompt its IDs, if it is a long one that is only to be counted."""
        if "prompt_token_ids" in prompt or type(text := prompt.get("prompt")) is not str:
            return
        is_long = not admits_slow_text(text, context, limits)
        is_whole = params.truncate_prompt_tokens is None
        is_a_count = is_whole and count_limit is not None and not params.return_token_offsets
        is_a_long_count = is_a_count and may_cut and len(text) > _LONG_COUNT_CHARS
        if is_a_long_count and (ids := in_parts(prompt, params)):
            prompt["prompt_token_ids"] = ids
        elif is_whole and (limit := params.max_input_tokens) and limit <= most_tokens:
            # Counting is tokenizing too, so it is done only for a text that is unlikely to fit.
            if is_long and is_far_over(text, limit, lambda one: len(encode_as(prompt, one)) // 4):
                raise past_the_context(params.max_total_tokens)
        elif is_costly and is_long:
            what = f"This request needs the slow tokenizer for over {most_bytes} bytes of text"
            raise past_limit(what, "--max-slow-text-mb")
        if params.return_token_offsets:
            check_offsets([text], context, limits)

    def tokenize(prompt: Json, params: TokenizeParams) -> Json:
        check(prompt, params)
        return tokenize_unchecked(prompt, params)

    async def tokenize_async(prompt: Json, params: TokenizeParams) -> Json:
        if _REPLACEMENT.get() is not None:  # vLLM's threads are bound to its own tokenizer.
            return tokenize(prompt, params)
        check(prompt, params)
        return await type(renderer).tokenize_prompt_async(renderer, prompt, params)

    def try_out() -> None:
        """If vLLM has changed too much for the guard, this raises, and no request meets it."""
        RequestMedia(limits).begin_render({}, None)
        tokenize({"prompt": "a"}, TokenizeParams(max_total_tokens=context))

    copy_context().run(try_out)
    renderer.tokenize_prompt, renderer.tokenize_prompt_async = tokenize, tokenize_async


def admits_slow_text(text: str, context: int, limits: Limits) -> bool:
    """Whether it is within `--max-slow-text-mb`. Also tells the supervisor how long it may take."""
    current_media().supervisor.expect(len(text) * _SECONDS_A_CHARACTER)
    most_bytes = _most_bytes(context, limits)
    return len(text[: most_bytes + 1].encode(errors="replace")) <= most_bytes


def check_offsets(prompts: list[Any], context: int, limits: Limits) -> None:
    """Each prompt's offsets are kept until the last is done."""
    most = _PROMPTS_WITH_OFFSETS * _most_bytes(context, limits)
    if sum([len(one) for one in prompts if type(one) is str]) > most:
        raise past_limit(f"Offsets are asked for over {most} characters", "--max-slow-text-mb")


def _most_bytes(context: int, limits: Limits) -> int:
    return max(int(limits.max_slow_text_mb * MIB), _BYTES_A_TOKEN * context)
