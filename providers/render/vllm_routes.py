"""The HTTP routes that render nothing, and which vLLM's own code answers alone."""

from functools import cached_property
from typing import TYPE_CHECKING

from vllm.entrypoints.scale_out.render.serving import ServingRender

from ...core.errors import Reason, RequestError
from ...core.json_text import read_body
from ...core.limits import list_length
from ...core.settings import Limits
from ..loading.optional import if_possible, unavailable
from .run import Run

if TYPE_CHECKING:
    from ..upstream.stock.decoding_routes import DecodingRoutes

_SECONDS_A_BYTE = 1e-6  # A derender decodes and parses token by token.
_SECONDS_A_REPLAYED_TOKEN = 1.5e-4  # For each chunk, a parser reads the whole answer again.


class VllmRoutes:
    def __init__(self, stock: ServingRender, limits: Limits) -> None:
        self._stock, self._flags, self._limits = stock, stock.app_state.args, limits

    async def answer(self, path: str, text: bytes, run: Run) -> bytes:
        if path == "/tokenizer_info" and not self._flags.enable_tokenizer_info_endpoint:
            message = "/tokenizer_info needs --enable-tokenizer-info-endpoint."
            raise RequestError(message, None, Reason.ROUTE_NOT_FOUND)
        if self._routes is None:
            raise unavailable("This route")
        run.media.begin_render({}, None)
        run.media.supervisor.expect(len(text) * _SECONDS_A_BYTE)
        body = read_body(text, self._limits)
        if type(state := body.get("stream_state")) is dict:
            replayed = list_length(state.get("output_token_ids"))
            run.media.supervisor.expect(replayed * _SECONDS_A_REPLAYED_TOKEN)
        return await self._routes.answer(path, body)

    @cached_property
    def _routes(self) -> "DecodingRoutes | None":
        """Built on first use, as most sidecars never need them."""

        def build() -> "DecodingRoutes":
            from ..upstream.stock.decoding_routes import DecodingRoutes

            return DecodingRoutes(self._stock)

        return if_possible("/detokenize and the derender routes", build)
