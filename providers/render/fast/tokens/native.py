"""fastokens, built from the loaded tokenizer's own definition. It is several times as fast."""

import json
from typing import Any

import fastokens

from .....core.fast_paths import StepAside
from .....core.requests import Json

_SPACE_MARK = "▁"


class NativeTokenizer:
    def __init__(self, stock: Any) -> None:
        """Takes a `TokenizersBackend`. Raises `StepAside` if fastokens cannot do its work."""
        backend = stock.backend_tokenizer
        definition, self._opening_space = backend.to_str(), ""
        if type(backend.pre_tokenizer).__name__ == "Metaspace":
            self._opening_space = " " * (backend.pre_tokenizer.prepend_scheme == "first")
            definition = json.dumps(_with_metaspace_as_normalizer(json.loads(definition)))
        try:
            self._native = fastokens.Tokenizer.from_json_str(definition)
        except ValueError as error:
            raise StepAside(f"fastokens cannot load it: {error}") from error
        self._native.no_truncation()
        self._native.no_padding()
        self._native.enable_segment_cache(0)  # It would serve all cache salts alike.
        self._splits_special = bool(stock.split_special_tokens)
        if self._opening_space and self._splits_special:
            raise StepAside("fastokens has no Metaspace step")
        self._openings_without_space = (" ", _SPACE_MARK, *stock.get_added_vocab())
        self.encode("a")  # The first call builds 50 MB of tables, which the workers then share.

    def encode(self, text: str) -> bytes:
        """Packed IDs, with none added. Raises `ValueError` for a byte that has no token."""
        if self._opening_space and text and not text.startswith(self._openings_without_space):
            text = self._opening_space + text
        try:
            return self._native.encode_batch_flat([text], False, self._splits_special)[0]
        except BaseException as error:
            if isinstance(error, Exception):
                raise
            raise RuntimeError("fastokens panicked") from error  # A panic is no `Exception`.


def _with_metaspace_as_normalizer(definition: Json) -> Json:
    """`LlamaTokenizer`'s Metaspace step marks each space, and puts a mark before a text.

    With the scheme "always" it does so after each added token too. With "first", `encode` does it.
    """
    step = definition["pre_tokenizer"]
    always = step["prepend_scheme"] == "always"

    def would_match_elsewhere(token: Json) -> bool:
        sees_the_marks = token["normalized"] and (always or token["lstrip"] or token["rstrip"])
        return (
            sees_the_marks or token["single_word"] or bool({" ", _SPACE_MARK} & {*token["content"]})
        )

    is_usual = (
        not (step["split"] or definition["normalizer"]) and step["replacement"] == _SPACE_MARK
    )
    if not is_usual or any(map(would_match_elsewhere, definition["added_tokens"])):
        raise StepAside("fastokens has no Metaspace step")
    patterns = [{"String": " "}, *[{"Regex": rf"\A(?!{_SPACE_MARK})"}] * always]
    steps = [{"type": "Replace", "pattern": one, "content": _SPACE_MARK} for one in patterns]
    normalizer = {"type": "Sequence", "normalizers": steps}
    return definition | {"pre_tokenizer": None, "normalizer": normalizer}
