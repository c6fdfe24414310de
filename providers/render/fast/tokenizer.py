"""The `tokenizer` fast path: fastokens, built from the loaded tokenizer's own definition."""

import fastokens
from vllm.renderers import BaseRenderer, TokenizeParams

from ....core.errors import RequestError
from ....core.fast_paths import StepAside
from ....core.packed_ids import PackedIds
from ....core.results import Report
from ...upstream.tokenizers import require_plain_tokenizer

_PIECE_CHARS = 1 << 16


class FastTokenizer:
    def __init__(self, renderer: BaseRenderer, cache_bytes: int) -> None:
        """Raises `StepAside` if this tokenizer cannot be replaced."""
        require_plain_tokenizer(renderer)
        if renderer.model_config.is_encoder_decoder:
            raise StepAside("the model has an encoder")
        tokenizer = renderer.tokenizer
        try:
            self._native = fastokens.Tokenizer.from_json_str(tokenizer.backend_tokenizer.to_str())
        except ValueError as error:
            raise StepAside(f"fastokens cannot load this tokenizer: {error}") from error
        self._native.no_truncation()
        self._native.no_padding()
        self._native.encode("a")  # Builds 50 MB of tables now, so that workers share them.
        self._native.enable_segment_cache(cache_bytes)
        self._split_special = bool(tokenizer.split_special_tokens)
        self._cut_left = tokenizer.truncation_side == "left"
        self._adds_tokens = tokenizer.num_special_tokens_to_add() > 0
        self._hits = self._misses = 0

    def encode(self, text: str, params: TokenizeParams, report: Report) -> PackedIds:
        if params.return_token_offsets:
            raise StepAside("offsets")
        truncating = params.truncate_prompt_tokens is not None
        if truncating and params.needs_detokenization:
            raise StepAside("echo")
        special = params.add_special_tokens
        limit = params.get_encode_kwargs().get("max_length")
        try:
            if limit and not truncating and self._is_far_over(text, limit):
                raise _past_the_context(params)
            data, _ = self._native.encode_batch_flat([text], special, self._split_special)
        except ValueError:  # A byte with no token, which the stock tokenizer drops.
            raise StepAside("text") from None
        except BaseException as error:
            if isinstance(error, Exception):
                raise
            raise RuntimeError("fastokens panicked") from error  # A panic is no `Exception`.
        self._count_cache_lookups(report)
        if limit is not None and len(data) > 4 * limit:
            # Without `truncating`, the limit is one past the context, and vLLM refuses next.
            if truncating and (limit == 0 or (special and self._adds_tokens)):
                raise StepAside("truncation")  # The stock tokenizer cuts between BOS and the text.
            data = data[-4 * limit :] if self._cut_left else data[: 4 * limit]
        return PackedIds(data)

    def _is_far_over(self, text: str, limit: int) -> bool:
        """Counts a huge text in pieces, to stop early. 30 MB of one letter would take 20 s."""
        if len(text) < max(6 * limit, 8 * _PIECE_CHARS):
            return False
        count = 0
        for start in range(0, len(text), _PIECE_CHARS):
            # A cut changes the count by a few tokens, so allow for far more than that.
            count += len(self._native.encode(text[start : start + _PIECE_CHARS])) - 256
            if count > 1.1 * limit:
                return True
        return False

    def _count_cache_lookups(self, report: Report) -> None:
        if stats := self._native.segment_cache_stats():
            hits, misses = stats["hits"], stats["misses"]
            report.caches.append(("segments", hits - self._hits, misses - self._misses))
            self._hits, self._misses = hits, misses


def _past_the_context(params: TokenizeParams) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {params.max_total_tokens} tokens, and the prompt "
        "has far more. Send less, or set truncate_prompt_tokens.",
        "input_tokens",
    )
