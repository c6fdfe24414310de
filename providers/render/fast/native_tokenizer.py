"""The `tokenizer` fast path: fastokens, built from the loaded tokenizer's own definition.

This module replaces only the step from text to IDs, and restates nothing of vLLM's. So it runs on
any version, once it has passed the check at start.
"""

from typing import Any

import fastokens
from transformers import BatchEncoding

from ....core.fast_paths import StepAside
from ....core.packed_ids import PackedIds
from ....core.requests import Json
from ...upstream.copies import shallow_copy
from ...upstream.encoders.tokenizers import require_plain_tokenizer
from ..run import Run
from .cuts import Cuts

_KNOWN_OPTIONS = {"add_special_tokens", "truncation", "max_length"}


class NativeTokenizer:
    """Gives packed IDs."""

    def __init__(self, stock: Any) -> None:
        """Takes transformers' tokenizer. Raises `StepAside` if that cannot be replaced."""
        require_plain_tokenizer(stock)
        backend = stock.backend_tokenizer
        try:
            self._native = fastokens.Tokenizer.from_json_str(backend.to_str())
        except ValueError as error:
            raise StepAside(f"fastokens cannot load this tokenizer: {error}") from error
        self._native.no_truncation()
        self._native.no_padding()
        self._native.enable_segment_cache(0)  # It would serve all cache salts alike.
        self._stock, self._split_special = stock, bool(stock.split_special_tokens)
        self._cuts_left = stock.truncation_side == "left"
        # The first call also builds 50 MB of tables, which the workers then share.
        wrapped = self._native.encode_batch_flat(["a"], True)[0]
        self.before, bare, self.after = wrapped.partition(self.encode("a"))
        if not bare:
            raise StepAside("the tokenizer does more than put its special tokens around a text")
        self._class_for_vllm = type(type(stock).__name__, (_CallsNative, type(stock)), {})

    def cuts(self) -> Cuts:
        normalizer = str(self._stock.backend_tokenizer.normalizer)
        added = [] if self._split_special else self._native.added_tokens()
        return Cuts(added, normalizes=normalizer not in ("None", "Sequence(normalizers=[])"))

    def encode(self, text: str) -> bytes:
        """Adds no special tokens. Raises `ValueError` for a byte that has no token."""
        try:
            return self._native.encode_batch_flat([text], False, self._split_special)[0]
        except BaseException as error:
            if isinstance(error, Exception):
                raise
            raise RuntimeError("fastokens panicked") from error  # A panic is no `Exception`.

    def finish(
        self, parts: list[bytes], add_special_tokens: bool, most_tokens: int | None
    ) -> bytes:
        """Joins what `encode` gave. As in transformers, truncation spares the special tokens."""
        before, after = (self.before, self.after) if add_special_tokens else (b"", b"")
        data = b"".join([before, *parts, after])
        if most_tokens is None or len(data) <= 4 * most_tokens:
            return data
        if (room := 4 * most_tokens - len(before + after)) <= 0:
            raise StepAside("truncation")
        bare = data[len(before) : len(data) - len(after)]
        return before + (bare[-room:] if self._cuts_left else bare[:room]) + after

    def for_vllm(self, run: Run) -> Any:
        """A copy of the stock tokenizer, for one request, whose calls are answered here.

        A call raises `StepAside` if it needs the stock tokenizer.
        """
        twin = shallow_copy(self._stock, self._class_for_vllm)
        vars(twin)["native_call"] = lambda *call: run.attempt("tokenizer", self._call, *call)
        return twin

    def _call(self, text: str, options: Json) -> BatchEncoding:
        if not options.keys() <= _KNOWN_OPTIONS:
            raise StepAside("offsets" if "return_offsets_mapping" in options else "truncation")
        most_tokens = options.get("max_length")
        if options.get("truncation", False) is not (most_tokens is not None):
            raise StepAside("truncation")  # transformers would choose a length or a strategy.
        try:
            bare = self.encode(text)
        except ValueError:
            raise StepAside("text") from None
        ids = self.finish([bare], options.get("add_special_tokens", True), most_tokens)
        return BatchEncoding({"input_ids": PackedIds(ids)[:]})


class _CallsNative:
    native_call: Any

    def __call__(self, text: Any, *arguments: Any, **options: Any) -> Any:
        if type(text) is str and not arguments and (made := self.native_call(text, options)):
            return made
        raise StepAside("text")
