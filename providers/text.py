"""Plain tokenizing and detokenizing, as on vLLM's `/tokenize` and `/detokenize`."""

from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.entrypoints.serve.tokenize.protocol import DetokenizeRequest, TokenizeCompletionRequest
from vllm.renderers.params import apply_max_tokenize_tokens, resolve_max_tokenize_tokens
from vllm.tokenizers.detokenizer_utils import detokenize_incrementally

from ..core.errors import Reason, RequestError
from . import refusals
from .fast.packed import pack
from .run import CURRENT, Run


class TextCodec:
    def __init__(self, stock: ServingRender, fast: ServingRender, max_tokens: int | None) -> None:
        self._stock, self._fast = stock, fast
        self._config = stock.model_config
        self._tokenizer = stock.online_renderer.renderer.tokenizer
        self._max_tokens = resolve_max_tokenize_tokens(max_tokens, self._config.max_model_len)
        self._max_id = max(self._tokenizer.max_token_id, self._config.get_vocab_size() - 1)

    async def tokenize(self, model: str, text: str, add_special_tokens: bool, run: Run) -> bytes:
        CURRENT.set(run)
        request = TokenizeCompletionRequest(
            model=model, prompt=text, add_special_tokens=add_special_tokens
        )
        await self._check_model(request)
        serving = self._fast if "inline" in run.paths else self._stock
        params = apply_max_tokenize_tokens(request.build_tok_params(self._config), self._max_tokens)
        try:
            prompt = serving.online_renderer.renderer.tokenize_prompt({"prompt": text}, params)
        except Exception as error:
            raise refusals.from_exception(error) from error
        run.report.tokens = len(prompt["prompt_token_ids"])
        return pack(prompt["prompt_token_ids"])

    async def check_ids(self, model: str, ids: list[int]) -> None:
        await self._check_model(DetokenizeRequest(model=model, tokens=[]))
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
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def pieces(self, ids: list[int]) -> list[str]:
        """The text that each token adds."""
        pieces: list[str] = []
        tokens: list[str] = []
        offsets = [0, 0]
        for token_id in ids:
            new, piece, *offsets = detokenize_incrementally(
                self._tokenizer, [token_id], tokens, *offsets
            )
            tokens += new
            if len(tokens) - offsets[1] > 16:  # Bytes that make no character would pile up.
                piece = self.decode(ids[len(tokens) - 17 : len(tokens)])
                offsets = [len(tokens), len(tokens)]
            pieces.append(piece)
        return pieces

    async def _check_model(self, request: object) -> None:
        if refusal := await self._stock._check_model(request):
            raise refusals.from_reply(refusal)
