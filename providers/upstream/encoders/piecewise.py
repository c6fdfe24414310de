"""Renderers whose encoder tokenizes each piece of a chat on its own, and gives IDs."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.renderers import BaseRenderer

from ..copies import shallow_copy
from .tokenizers import without_pool

FOLLOWS = {
    "template/piecewise": [
        "vllm.renderers.ergo:ErgoRenderer",
        "vllm.renderers.inkling:_HfBackedTmlTokenizer",
        "vllm.renderers.inkling:InklingRenderer",
        "vllm.renderers.kimi_k3:KimiK3Renderer",
        "vllm.renderers.qwen4:Qwen4Renderer",
    ],
}

_ENCODING_METHODS = ("encode", "_encode_text_piece")  # The second is Kimi K3's.


def encoding_through(renderer: BaseRenderer, encode: Callable[..., list[int]]) -> BaseRenderer:
    """A copy whose tokenizer calls `encode` with its own method, and that method's arguments."""
    stock, own = renderer.tokenizer, copy.copy(renderer)
    own.tokenizer = shallow_copy(stock, without_pool(type(stock)))
    for name in _ENCODING_METHODS:
        if method := getattr(stock, name, None):
            vars(own.tokenizer)[name] = partial(encode, method)
    if adapter := vars(own).get("_inkling_tokenizer"):
        own._inkling_tokenizer = _on(adapter, own.tokenizer)
    return own


def _on(adapter: Any, tokenizer: Any) -> Any:
    twin = shallow_copy(adapter)
    twin._tokenizer = tokenizer
    return twin
