"""Guards the stock tokenizer, which takes a microsecond and 250 bytes for each byte of text."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedTokenizerBase
from vllm.renderers import BaseRenderer, TokenizeParams

from ...core.errors import RequestError
from ...core.limits import past_limit
from ...core.requests import Json
from ...core.settings import MIB, Limits
from ..media.connector import current_media

_SECONDS_A_CHARACTER = 1e-6
_COUNTED_CHARS = 1 << 16
_BYTES_A_TOKEN = 8
_PROMPTS_WITH_OFFSETS = 2


def guard_tokenizer(renderer: BaseRenderer, limits: Limits) -> None:
    """Call before the renderer is copied."""
    tokenizer, context = renderer.tokenizer, renderer.model_config.max_model_len
    most_bytes = _most_bytes(context, limits)
    is_costly = isinstance(tokenizer, PreTrainedTokenizerBase)  # Mistral's own is not.

    def count(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False))

    def check(text: str, params: TokenizeParams) -> None:
        current_media().supervisor.expect(len(text) * _SECONDS_A_CHARACTER)
        is_bounded = params.max_input_tokens and params.max_input_tokens <= context
        if params.truncate_prompt_tokens is None and is_bounded:
            if is_far_over(text, params.max_input_tokens, count):
                raise past_the_context(params)
        elif is_costly and len(text[: most_bytes + 1].encode(errors="replace")) > most_bytes:
            what = f"This request needs the slow tokenizer for over {most_bytes} bytes of text"
            raise past_limit(what, "--max-slow-text-mb")
        if params.return_token_offsets:
            check_offsets([text], context, limits)

    def guarded(tokenize: Any) -> Any:
        def tokenize_checked(prompt: Json, params: TokenizeParams) -> Any:
            if "prompt_token_ids" not in prompt and type(prompt.get("prompt")) is str:
                check(prompt["prompt"], params)
            return tokenize(prompt, params)

        return tokenize_checked

    renderer.tokenize_prompt = guarded(renderer.tokenize_prompt)
    renderer.tokenize_prompt_async = guarded(renderer.tokenize_prompt_async)


def check_offsets(prompts: list[Any], context: int, limits: Limits) -> None:
    """Each prompt's offsets are kept until the last is done."""
    most = _PROMPTS_WITH_OFFSETS * _most_bytes(context, limits)
    if sum([len(one) for one in prompts if type(one) is str]) > most:
        raise past_limit(f"Offsets are asked for over {most} characters", "--max-slow-text-mb")


def _most_bytes(context: int, limits: Limits) -> int:
    return max(int(limits.max_slow_text_mb * MIB), _BYTES_A_TOKEN * context)


def is_far_over(text: str, limit: int, count: Callable[[str], int], least_chars: int = 0) -> bool:
    """Counts a long text in parts, to stop early. 30 MB of one letter would take 20 s."""
    if len(text) < max(2 * limit, 2 * _COUNTED_CHARS, least_chars):
        return False
    total = 0
    for start in range(0, len(text), _COUNTED_CHARS):
        # A cut changes the count by a few tokens, so allow for far more than that.
        total += count(text[start : start + _COUNTED_CHARS]) - 256
        if total > 1.1 * limit:
            return True
    return False


def past_the_context(params: TokenizeParams) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {params.max_total_tokens} tokens, and the prompt "
        "has far more. Send less, or set truncate_prompt_tokens.",
        "input_tokens",
    )
