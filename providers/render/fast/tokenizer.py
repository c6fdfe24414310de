"""The `tokenizer` fast path: fastokens, built from the loaded tokenizer's own definition."""

from math import inf
from sys import getsizeof

import fastokens
from vllm.renderers import BaseRenderer, TokenizeParams

from ....core.errors import RequestError
from ....core.fast_paths import StepAside
from ....core.packed_ids import PackedIds, pack
from ...upstream.tokenizers import require_plain_tokenizer
from ..memory.trails import NO_TRAIL, Trail
from ..run import Run
from .cuts import Cuts
from .segments import Segments

_PIECE_CHARS = 4096
_COUNTED_CHARS = 1 << 16


class FastTokenizer:
    def __init__(self, renderer: BaseRenderer) -> None:
        """Raises `StepAside` if this tokenizer cannot be replaced."""
        require_plain_tokenizer(renderer)
        if renderer.model_config.is_encoder_decoder:
            raise StepAside("the model has an encoder")
        tokenizer = self._stock = renderer.tokenizer
        backend = tokenizer.backend_tokenizer
        try:
            self._native = fastokens.Tokenizer.from_json_str(backend.to_str())
        except ValueError as error:
            raise StepAside(f"fastokens cannot load this tokenizer: {error}") from error
        self._native.no_truncation()
        self._native.no_padding()
        self._native.enable_segment_cache(0)  # It would serve all cache salts alike.
        self._split_special = bool(tokenizer.split_special_tokens)
        self._cut_left = tokenizer.truncation_side == "left"
        # The first call also builds 50 MB of tables, which the workers then share.
        wrapped = self._native.encode_batch_flat(["a"], True)[0]
        self._before, bare, self._after = wrapped.partition(self._encode_natively("a"))
        if not bare:
            raise StepAside("the tokenizer does more than put its special tokens around a text")
        normalizes = str(backend.normalizer) not in ("None", "Sequence(normalizers=[])")
        added = [] if self._split_special else self._native.added_tokens()
        self._segments = Segments(Cuts(added, normalizes))

    def encode(
        self, text: str | list[str], params: TokenizeParams, trail: Trail, run: Run
    ) -> PackedIds:
        """`text` may be a list of pieces. Those that the last request had keep their tokens."""
        if params.return_token_offsets:
            raise StepAside("offsets")
        truncating = params.truncate_prompt_tokens is not None
        if truncating and params.needs_detokenization:
            raise StepAside("echo")
        limit = params.get_encode_kwargs().get("max_length")
        pieces, own_bytes = self._checked_pieces(text, params)

        def encode_segment(segment: str) -> bytes:
            if limit and not truncating and self._is_far_over(segment, limit):
                raise _past_the_context(params)
            try:
                return self._encode_natively(segment)
            except ValueError:  # A byte with no token, which the stock tokenizer drops.
                run.stepped_aside("tokenizer", "text")
                return pack(self._stock.encode(segment, add_special_tokens=False))

        most_bytes = 4 * limit if limit and not truncating else inf
        if trail is NO_TRAIL and len(pieces) == 1:
            ids = [encode_segment(pieces[0])]
        else:
            arguments = encode_segment, most_bytes, own_bytes, trail, run.report
            ids = self._segments.encode(pieces, *arguments)
        wraps = params.add_special_tokens and bool(self._before or self._after)
        data = b"".join([self._before, *ids, self._after] if wraps else ids)
        if limit is not None and len(data) > 4 * limit:
            # Without `truncating`, the limit is one past the context, and vLLM refuses next.
            if truncating and (limit == 0 or wraps):
                raise StepAside("truncation")  # The stock tokenizer cuts between BOS and the text.
            data = data[-4 * limit :] if self._cut_left else data[: 4 * limit]
        return PackedIds(data)

    def _checked_pieces(
        self, text: str | list[str], params: TokenizeParams
    ) -> tuple[list[str], int]:
        """After vLLM's steps before tokenizing. Also the bytes of the pieces that are made here."""
        if isinstance(text, list):
            # They refuse or cut only a text that could not fit even with the longest tokens.
            most_chars = (params.max_input_tokens or inf) * self._stock.max_chars_per_token
            if text and not params.do_lower_case and sum(map(len, text)) <= most_chars:
                return text, 0
            text = "".join(text)
        whole = params.apply_pre_tokenization(self._stock, {"prompt": text})["prompt"]
        pieces = [whole[at : at + _PIECE_CHARS] for at in range(0, len(whole), _PIECE_CHARS)]
        return pieces or [""], sum(map(getsizeof, pieces))

    def _encode_natively(self, text: str) -> bytes:
        try:
            return self._native.encode_batch_flat([text], False, self._split_special)[0]
        except BaseException as error:
            if isinstance(error, Exception):
                raise
            raise RuntimeError("fastokens panicked") from error  # A panic is no `Exception`.

    def _is_far_over(self, text: str, limit: int) -> bool:
        """Counts a huge text in parts, to stop early. 30 MB of one letter would take 20 s."""
        if len(text) < max(6 * limit, 8 * _COUNTED_CHARS):
            return False
        count = 0
        for start in range(0, len(text), _COUNTED_CHARS):
            try:
                ids = self._encode_natively(text[start : start + _COUNTED_CHARS])
            except ValueError:
                raise StepAside("text") from None
            # A cut changes the count by a few tokens, so allow for far more than that.
            count += len(ids) // 4 - 256
            if count > 1.1 * limit:
                return True
        return False


def _past_the_context(params: TokenizeParams) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {params.max_total_tokens} tokens, and the prompt "
        "has far more. Send less, or set truncate_prompt_tokens.",
        "input_tokens",
    )
