"""The `tokenizer` fast path: fastokens, built from the loaded tokenizer's own definition."""

from math import inf
from sys import getsizeof

import fastokens
from vllm.renderers import BaseRenderer, TokenizeParams

from ....core.fast_paths import StepAside
from ....core.packed_ids import PackedIds, pack
from ...upstream.encoders.tokenizers import require_plain_tokenizer
from ..long_text import PromptEncoder, context_of, past_the_context
from ..memory.conversation_cache import CachedConversation
from ..run import Run
from .cuts import Cuts
from .segments import Segments

_PIECE_CHARS = 4096
_AS_IT_IS = TokenizeParams(max_total_tokens=None, add_special_tokens=False)


class FastTokenizer:
    def __init__(self, renderer: BaseRenderer) -> None:
        """Raises `StepAside` if this tokenizer cannot be replaced."""
        require_plain_tokenizer(renderer)
        if renderer.model_config.is_encoder_decoder:
            raise StepAside("the model has an encoder")
        self._renderer = renderer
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
        self, text: str | list[str], params: TokenizeParams, cached: CachedConversation, run: Run
    ) -> PackedIds:
        """`text` may be a list of pieces. Those that the last request had keep their tokens."""
        truncating = params.truncate_prompt_tokens is not None
        if truncating and (params.return_token_offsets or params.needs_detokenization):
            raise StepAside("offsets" if params.return_token_offsets else "echo")
        limit = params.get_encode_kwargs().get("max_length")
        pieces, own_bytes = self._checked_pieces(text, params)

        def encode_whole(segment: str) -> bytes:
            try:
                return self._encode_natively(segment)
            except ValueError:  # A byte with no token, which the stock tokenizer drops.
                run.stepped_aside("tokenizer", "text")
                prompt = self._renderer.tokenize_prompt({"prompt": segment}, _AS_IT_IS)
                return pack(prompt["prompt_token_ids"])

        encode = PromptEncoder(encode_whole, context_of(params), run.media, run.count_limit).encode
        most_bytes = 4 * limit if limit and not truncating else inf
        ids = self._segments.encode(pieces, encode, most_bytes, own_bytes, cached, run.report)
        before, after = (self._before, self._after) if params.add_special_tokens else (b"", b"")
        data = b"".join([before, *ids, after])
        if limit is not None and len(data) > 4 * limit:
            # Without `truncating`, the limit is one past the context, and vLLM refuses next.
            if (room := 4 * limit - len(before + after)) <= 0:
                raise StepAside("truncation")
            bare = data[len(before) : len(data) - len(after)]
            return PackedIds(before + (bare[-room:] if self._cut_left else bare[:room]) + after)
        if params.return_token_offsets and not (limit and len(data) == 4 * limit):
            raise StepAside("offsets")  # Only now, so that a refusal costs little.
        return PackedIds(data)

    def _checked_pieces(
        self, text: str | list[str], params: TokenizeParams
    ) -> tuple[list[str], int]:
        """The text after vLLM's checks and cuts, and the memory of any pieces that are new."""
        if isinstance(text, list):
            # vLLM's checks affect only a text that could not fit even with the longest tokens.
            most_chars = (params.max_input_tokens or inf) * self._stock.max_chars_per_token
            if text and not params.do_lower_case and sum(map(len, text)) <= most_chars:
                return text, 0
            if params.truncate_prompt_tokens is None and sum(map(len, text)) > most_chars:
                raise past_the_context(params.max_total_tokens)  # Before it is copied twice more.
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
