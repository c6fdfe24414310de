"""The `Detokenize` method: from token IDs to their text, whole or token by token."""

from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.entrypoints.serve.tokenize.protocol import DetokenizeRequest

from ...core.errors import Reason, RequestError
from ..upstream.stock.refusals import blaming_the_request
from ..upstream.stock.serving import check_model_name, tokenize_limit

_MOST_PARTIAL_TOKENS = 16  # Bytes that make no character would pile up.


class Detokenizer:
    def __init__(self, stock: ServingRender) -> None:
        self._stock, self._max_tokens = stock, tokenize_limit(stock)
        self._tokenizer = stock.online_renderer.renderer.tokenizer
        self._max_id = max(self._tokenizer.max_token_id, stock.model_config.get_vocab_size() - 1)

    async def check_ids(self, model: str, ids: list[int]) -> None:
        await check_model_name(self._stock, DetokenizeRequest(model=model, tokens=[]))
        if self._max_tokens and len(ids) > self._max_tokens:
            raise RequestError(
                f"token_ids has {len(ids)} entries, and the limit is {self._max_tokens}. "
                "Send fewer, or raise --max-tokenize-tokens.",
                "token_ids",
                Reason.LIMIT_EXCEEDED,
            )
        if ids and max(ids) > self._max_id:
            raise RequestError(
                f"token_ids holds {max(ids)}, and the vocabulary ends at {self._max_id}.",
                "token_ids",
            )

    def decode(self, ids: list[int]) -> str:
        with blaming_the_request():
            return self._tokenizer.decode(ids, skip_special_tokens=False)

    def pieces(self, ids: list[int]) -> list[str]:
        """The text that each token adds."""
        pieces: list[str] = []
        context = done = 0  # A token's text may depend on the one before it.
        for end in range(1, len(ids) + 1):
            text = self.decode(ids[context:end])
            if text.endswith("\ufffd") and end - done <= _MOST_PARTIAL_TOKENS and end < len(ids):
                pieces.append("")
            else:
                pieces.append(text[len(self.decode(ids[context:done])) :])
                context, done = done, end
        return pieces
