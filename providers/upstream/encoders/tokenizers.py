"""Whether a model's text goes through the `tokenizers` library and nothing else."""

from typing import Any

from transformers import TokenizersBackend
from vllm.renderers import BaseRenderer, hf

from ....core.fast_paths import StepAside
from ..version import at_least


def require_plain_tokenizer(tokenizer: Any) -> None:
    """Raises `StepAside` if the tokenizer's JSON definition does not decide the tokens alone."""
    if not isinstance(tokenizer, TokenizersBackend):
        raise StepAside(f"fastokens has no counterpart of {type(tokenizer).__name__}")
    kinds = type(tokenizer).__mro__
    for kind in kinds[: kinds.index(TokenizersBackend)]:
        only_wraps = kind.__module__ == "vllm.tokenizers.hf"
        if not only_wraps and vars(kind).keys() & {"__call__", "_encode_plus"}:
            raise StepAside("the model has tokenizing code of its own")


def tokenizes_plainly(renderer: BaseRenderer) -> bool:
    """Whether the renderer does no more with a prompt's text than hand it to its tokenizer."""
    plain = [BaseRenderer, hf.BaseHfRenderer] if at_least(0, 35) else [BaseRenderer]
    is_inherited = type(renderer)._tokenize_prompt in [one._tokenize_prompt for one in plain]
    return is_inherited and not renderer.model_config.is_encoder_decoder


def truncation_keeps_special_tokens(renderer: BaseRenderer) -> bool:
    """Whether vLLM, cutting a side that the request chose, spares those the tokenizer added."""
    return at_least(0, 36) and isinstance(renderer, hf.BaseHfRenderer)
