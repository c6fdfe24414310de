"""The `tokenizer` fast path inside `inline`, where it also resumes a conversation's last text."""

from functools import partial
from math import inf
from sys import getsizeof

from vllm.renderers import BaseRenderer, TokenizeParams

from .....core.errors import RequestError
from .....core.fast_paths import StepAside
from .....core.packed_ids import PackedIds, pack
from .....core.requests import Json
from ....upstream.encoders.tokenizers import truncation_keeps_special_tokens
from ...long_text import PromptEncoder, context_of, past_the_context
from ...memory.conversation_cache import CachedConversation
from ...run import Run
from ...slow_tokenizer import admits_slow_text
from .segments import Segments
from .text_tokenizer import TextTokenizer

FOLLOWS = {
    "inline": [
        "vllm.renderers.params:TokenizeParams",
        "vllm.renderers.base:BaseRenderer._tokenize_prompt",
        "vllm.renderers.base:BaseRenderer._tokenize_text_prompt",
        "vllm.renderers.hf:tokenize_prompt",
        "vllm.renderers.hf:BaseHfRenderer._tokenize_prompt",
    ],
}

_PIECE_CHARS = 4096
_CHARS_A_TOKEN = 8
_AS_IT_IS = TokenizeParams(max_total_tokens=None, add_special_tokens=False)


class FastTokenizer:
    def __init__(self, renderer: BaseRenderer, texts: TextTokenizer) -> None:
        self._renderer, self._stock, self._texts = renderer, renderer.tokenizer, texts
        self._keeps_special_tokens = truncation_keeps_special_tokens(renderer)
        self._segments = Segments(texts.cuts())

    def encode(
        self, text: str | list[str], params: TokenizeParams, cached: CachedConversation, run: Run
    ) -> Json:
        """The fields that tokenizing adds to a prompt.

        `text` may be a list of pieces. Those that the last request had keep their tokens.
        """
        truncating = params.truncate_prompt_tokens is not None
        if truncating and (params.return_token_offsets or params.needs_detokenization):
            raise StepAside("offsets" if params.return_token_offsets else "echo")
        limit = params.get_encode_kwargs().get("max_length")
        pieces, own_bytes = self._checked_pieces(text, params)
        is_native = self._texts.native is not None
        if (
            truncating
            and not is_native
            and sum(map(len, pieces)) > _CHARS_A_TOKEN * (params.max_total_tokens or 0)
        ):
            raise StepAside("truncation")  # Only the guard of the slow tokenizer would bound it.
        one_segment = partial(self._natively if is_native else self._slowly, run)
        bounds = context_of(params), run.media, run.count_limit
        encode = PromptEncoder(one_segment, *bounds, may_cut=is_native).encode
        most_bytes = 4 * limit if limit and not truncating else inf
        ids = self._segments.encode(pieces, encode, most_bytes, own_bytes, cached, run.report)
        # Without `truncating`, the limit is one past the context, and vLLM refuses next.
        data = self._texts.finish(ids, params.add_special_tokens, limit)
        if params.return_token_offsets and not (limit and len(data) == 4 * limit):
            raise StepAside("offsets")  # Only now, so that a refusal costs little.
        fields: Json = {"prompt_token_ids": PackedIds(data)}
        vllm_truncates = truncating and params.truncation_side is not None
        if vllm_truncates and params.add_special_tokens and self._keeps_special_tokens:
            before, after = len(self._texts.before) // 4, len(self._texts.after) // 4
            bare = len(data) // 4 - before - after
            fields["prompt_special_tokens_mask"] = [1] * before + [0] * bare + [1] * after
        return fields

    def _natively(self, run: Run, segment: str) -> bytes:
        assert self._texts.native
        try:
            return self._texts.native.encode(segment)
        except ValueError:  # A byte with no token, which the stock tokenizer drops.
            run.stepped_aside("tokenizer", "text")
            return self._slowly(run, segment)

    def _slowly(self, run: Run, segment: str) -> bytes:
        """Steps aside if the segment is too long for the guard, which must then see the whole."""
        if encode := self._texts.in_python:
            context = self._renderer.model_config.max_model_len
            if not admits_slow_text(segment, context, run.media.limits):
                raise StepAside("text")
            return encode(segment)
        try:
            prompt = self._renderer.tokenize_prompt({"prompt": segment}, _AS_IT_IS)
        except RequestError:
            raise StepAside("text") from None
        return pack(prompt["prompt_token_ids"])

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
