"""What the `tokenizer` fast path knows of a model's tokenizer: where to cut, and what it adds.

This module restates nothing of vLLM's. So it runs on any version, once it has passed the check at
start.
"""

import logging
from typing import Any

from transformers import BatchEncoding, TokenizersBackend

from .....core.fast_paths import StepAside
from .....core.packed_ids import PackedIds, pack
from .....core.requests import Json
from ....upstream.copies import shallow_copy
from ....upstream.encoders.python_tokenizer import python_encoder
from ....upstream.encoders.tokenizers import added_tokens_of, require_cutting_at_added_tokens
from ...run import Run
from .cuts import Cuts
from .native import NativeTokenizer

log = logging.getLogger(__name__)

_KNOWN_OPTIONS = {"add_special_tokens", "truncation", "max_length"}


class TextTokenizer:
    def __init__(self, stock: Any) -> None:
        """Takes transformers' tokenizer. Raises `StepAside` if its texts cannot be cut."""
        require_cutting_at_added_tokens(stock)
        self._stock, self._cuts_left = stock, stock.truncation_side == "left"
        self.native = _native_or_none(stock)
        """The tokenizer as fastokens runs it, if it can."""
        self.in_python = python_encoder(stock)
        """Encodes on a Python class. Without this or `native`, new segments take the stock call."""
        wrapped, bare = (pack(stock("a", add_special_tokens=on).input_ids) for on in (True, False))
        self.before, bare, self.after = wrapped.partition(bare)
        if not bare:
            raise StepAside("the tokenizer does more than put its special tokens around a text")
        self._class_for_vllm = type(type(stock).__name__, (_CallsNative, type(stock)), {})

    def cuts(self) -> Cuts:
        return Cuts(*added_tokens_of(self._stock))

    def finish(
        self, parts: list[bytes], add_special_tokens: bool, most_tokens: int | None
    ) -> bytes:
        """Joins packed IDs. As in transformers, truncation spares the special tokens."""
        before, after = (self.before, self.after) if add_special_tokens else (b"", b"")
        data = b"".join([before, *parts, after])
        if most_tokens is None or len(data) <= 4 * most_tokens:
            return data
        if (room := 4 * most_tokens - len(before + after)) <= 0:
            raise StepAside("truncation")
        bare = data[len(before) : len(data) - len(after)]
        return before + (bare[-room:] if self._cuts_left else bare[:room]) + after

    def for_vllm(self, run: Run) -> Any:
        """A copy of the stock tokenizer, for one request, whose calls fastokens answers.

        A call raises `StepAside` if it needs the stock tokenizer. None if all calls would.
        """
        if not self.native:
            return None
        twin = shallow_copy(self._stock, self._class_for_vllm)
        vars(twin)["native_call"] = lambda *call: run.attempt("tokenizer", self._call, *call)
        return twin

    def _call(self, text: str, options: Json) -> BatchEncoding:
        if not options.keys() <= _KNOWN_OPTIONS:
            raise StepAside("offsets" if "return_offsets_mapping" in options else "truncation")
        most_tokens = options.get("max_length")
        if options.get("truncation", False) is not (most_tokens is not None):
            raise StepAside("truncation")  # transformers would choose a length or a strategy.
        assert self.native
        try:
            bare = self.native.encode(text)
        except ValueError:
            raise StepAside("text") from None
        ids = self.finish([bare], options.get("add_special_tokens", True), most_tokens)
        return BatchEncoding({"input_ids": PackedIds(ids)[:]})


def _native_or_none(stock: Any) -> NativeTokenizer | None:
    try:
        if not isinstance(stock, TokenizersBackend):
            raise StepAside("it is a Python class")
        return NativeTokenizer(stock)
    except StepAside as reason:
        log.info("New text goes through the model's own tokenizer, since %s", reason)
        return None


class _CallsNative:
    native_call: Any

    def __call__(self, text: Any, *arguments: Any, **options: Any) -> Any:
        if type(text) is str and not arguments and (made := self.native_call(text, options)):
            return made
        raise StepAside("text")
