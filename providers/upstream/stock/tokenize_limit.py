"""`--max-tokenize-tokens`, which vLLM has since 0.35."""

from argparse import Namespace

from vllm.renderers import TokenizeParams, params

from ..version import at_least

HAS_LIMIT = at_least(0, 35)


def tokenize_limit(flags: Namespace, max_model_len: int) -> int | None:
    if not HAS_LIMIT:
        return None
    return params.resolve_max_tokenize_tokens(flags.max_tokenize_tokens, max_model_len)


def within_limit(tokenize_params: TokenizeParams, limit: int | None) -> TokenizeParams:
    return params.apply_max_tokenize_tokens(tokenize_params, limit) if limit else tokenize_params
