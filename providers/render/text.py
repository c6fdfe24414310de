"""`Tokenize` and `Detokenize`, which have no template."""

from typing import TYPE_CHECKING

from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.entrypoints.serve.tokenize.protocol import DetokenizeRequest, TokenizeCompletionRequest

from ...core.errors import Reason, RequestError
from ...core.packed_ids import pack
from ..upstream.stock.refusals import blaming_the_request
from ..upstream.stock.serving import check_model_name
from ..upstream.stock.tokenize_limit import within_limit
from .memory.conversation_cache import ConversationCache
from .run import Run
from .tokenize import Tokenizer

if TYPE_CHECKING:
    from .fast.tokenizer import FastTokenizer

_MOST_PARTIAL_TOKENS = 16  # Bytes that make no character would pile up.


class TextCodec:
    def __init__(
        self, stock: ServingRender, fast: "FastTokenizer | None", conversations: ConversationCache
    ) -> None:
        renderer = stock.online_renderer.renderer
        self._stock, self._config, self._conversations = stock, stock.model_config, conversations
        self._tokenizer, self._stage = renderer.tokenizer, Tokenizer(renderer, fast)
        self._max_tokens = stock.tokenize_limit
        self._max_id = max(self._tokenizer.max_token_id, self._config.get_vocab_size() - 1)

    async def tokenize(self, model: str, text: str, add_special_tokens: bool, run: Run) -> bytes:
        request = TokenizeCompletionRequest(
            model=model, prompt=text, add_special_tokens=add_special_tokens
        )
        await check_model_name(self._stock, request)
        params = within_limit(request.build_tok_params(self._config), self._max_tokens)
        cached = self._conversations.by_prefix("text", text)
        run.media.begin_render({}, None)
        with blaming_the_request():
            ids = self._stage.tokenize({"prompt": text}, params, cached, run)["prompt_token_ids"]
        run.report.tokens = len(ids)
        return pack(ids)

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
