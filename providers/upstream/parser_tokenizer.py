"""The tokenizer for the output parser that vLLM builds only to have it adjust a request."""

from typing import Any

from vllm.utils.mistral import is_mistral_tokenizer


def for_adjusting_requests(tokenizer: Any) -> Any:
    """A new parser compiles a pattern for each special token, to drop it from a model's output.

    For the thousand that Mistral's tokenizer has, that takes 100 ms. So this copy lists none.
    """
    if not is_mistral_tokenizer(tokenizer):
        return tokenizer
    kind = type(tokenizer)
    twin = object.__new__(type(kind.__name__, (kind,), {"all_special_tokens": ()}))
    vars(twin).update(vars(tokenizer))
    return twin
