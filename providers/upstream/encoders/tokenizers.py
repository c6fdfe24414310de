"""Whether a model's tokenizer and its renderer treat a text as transformers and vLLM do."""

from typing import Any

from transformers import PythonBackend, TokenizersBackend
from vllm.renderers import BaseRenderer, hf
from vllm.tokenizers.hf import ThreadSafeHFTokenizerMixin

from ....core.fast_paths import StepAside
from ....core.requests import Json
from ..followed.known_code import require_known
from ..version import at_least

FOLLOWS = {
    "tokenizer/python": [
        "transformers.tokenization_python:Trie",
        "transformers.tokenization_python:PythonBackend.tokenize",
        "transformers.tokenization_python:PythonBackend._encode_plus",
        "transformers.tokenization_python:PythonBackend.prepare_for_model",
    ],
}

_SEE_A_WHOLE_TEXT: dict[type, set[str]] = {
    TokenizersBackend: {"__call__", "_encode_plus"},
    PythonBackend: {"__call__", "_encode_plus", "tokenize", "prepare_for_tokenization"}
    | {"prepare_for_model", "truncate_sequences"},
}
_FLAGS = ("lstrip", "rstrip", "single_word", "normalized")


def require_cutting_at_added_tokens(tokenizer: Any) -> None:
    """Raises `StepAside` unless the model's own code sees only the text between added tokens."""
    kinds = type(tokenizer).__mro__
    if (base := next((one for one in kinds if one in _SEE_A_WHOLE_TEXT), None)) is None:
        raise StepAside(f"{type(tokenizer).__name__} does not cut a text at added tokens")
    for kind in kinds[: kinds.index(base)]:
        if not only_wraps(kind) and vars(kind).keys() & _SEE_A_WHOLE_TEXT[base]:
            raise StepAside("the model's tokenizer has code of its own for a whole text")
    if base is PythonBackend:
        require_known("tokenizer/python")
        if any(token.single_word for token in tokenizer.added_tokens_decoder.values()):
            raise StepAside("an added token of the model's tokenizer may join its neighbours")


def only_wraps(kind: type) -> bool:
    """Whether it is one of the classes with which vLLM adds caches and a pool to a tokenizer."""
    return kind.__module__ == "vllm.tokenizers.hf"


def without_pool(kind: type) -> type:
    """vLLM's pool hands each call to another tokenizer, which a changed copy must not do."""
    return kind.__bases__[0] if issubclass(kind, ThreadSafeHFTokenizerMixin) else kind


def added_tokens_of(tokenizer: Any) -> tuple[list[Json], bool]:
    """Those that it takes out of a text, as in a `tokenizer.json`, and whether it normalizes."""
    tokens = [] if tokenizer.split_special_tokens else tokenizer.added_tokens_decoder.values()
    added = [{key: getattr(one, key) for key in ("content", *_FLAGS)} for one in tokens]
    if isinstance(tokenizer, PythonBackend):
        return [one | {"normalized": False} for one in added], False
    normalizer = str(tokenizer.backend_tokenizer.normalizer)
    return added, normalizer not in ("None", "Sequence(normalizers=[])")


def tokenizes_plainly(renderer: BaseRenderer) -> bool:
    """Whether the renderer does no more with a prompt's text than hand it to its tokenizer."""
    plain = [BaseRenderer, hf.BaseHfRenderer] if at_least(0, 35) else [BaseRenderer]
    is_inherited = type(renderer)._tokenize_prompt in [one._tokenize_prompt for one in plain]
    return is_inherited and not renderer.model_config.is_encoder_decoder


def truncation_keeps_special_tokens(renderer: BaseRenderer) -> bool:
    """Whether vLLM, cutting a side that the request chose, spares those the tokenizer added."""
    return at_least(0, 36) and isinstance(renderer, hf.BaseHfRenderer)
