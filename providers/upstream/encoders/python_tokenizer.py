"""Runs a tokenizer that is a Python class, as Kimi's is, without transformers' loops around it.

transformers walks a trie for each character, and makes two calls for each token. That takes about
as long as the model's own code, which still sees all the text between added tokens.
"""

import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from transformers import PythonBackend

from ....core.packed_ids import pack
from ..copies import shallow_copy

FOLLOWS = {
    "tokenizer/python": [
        "transformers.tokenization_python:Trie",
        "transformers.tokenization_python:PythonBackend._encode_plus",
        "transformers.tokenization_utils_base:PreTrainedTokenizerBase.convert_tokens_to_ids",
    ],
}


def python_encoder(stock: Any) -> Callable[[str], bytes] | None:
    """A function from a text to its packed IDs, with no special tokens around them.

    `stock` must have passed `require_cutting_at_added_tokens`. None if it is not a Python class,
    or if it converts whole lists of tokens itself, where a token's ID may depend on its neighbours.
    """
    if not isinstance(stock, PythonBackend):
        return None
    if type(stock).convert_tokens_to_ids is not PythonBackend.convert_tokens_to_ids:
        return None
    tokenize, id_of = _with_pattern_for_trie(stock).tokenize, _TokenIds(stock).__getitem__
    return lambda text: pack(list(map(id_of, tokenize(text))))


class _TokenIds(dict[str, int]):
    """The ID that a tokenizer gives each token of its vocabulary. It is asked about any other."""

    def __init__(self, stock: Any) -> None:
        self._convert, tokens = stock.convert_tokens_to_ids, list(stock.get_vocab())
        super().__init__(zip(tokens, self._convert(tokens), strict=True))

    def __missing__(self, token: str) -> Any:
        return self._convert([token])[0]


def _with_pattern_for_trie(stock: Any) -> Any:
    """A copy that finds added tokens with a pattern. The two agree unless one contains another."""
    tokens = stock.tokens_trie._tokens
    all_of_them = "\0".join(tokens)
    if not tokens or any(all_of_them.count(token) > 1 for token in tokens):
        return stock
    split, twin = re.compile(f"({'|'.join(map(re.escape, tokens))})").split, shallow_copy(stock)
    twin.tokens_trie = SimpleNamespace(split=lambda text: list(filter(None, split(text))))
    return twin
