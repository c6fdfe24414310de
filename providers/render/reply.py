"""The reply stage: vLLM's checks of a request, and its sampling settings beside the prompt.

vLLM does the first before it renders and the second after, so this stage surrounds the others.
"""

from typing import TYPE_CHECKING

from vllm.entrypoints.scale_out.render.serving import ServingRender

from ...core.requests import RenderRequest
from ...core.results import Rendered
from ..upstream.calls.paused_call import PausedCall, TokensCall, pausing
from ..upstream.stock.serving import render_whole
from ..upstream.stock.token_routes import tokenize_whole
from .fast.build import DirectReply
from .parsed import Parsed
from .run import Run

if TYPE_CHECKING:
    from ..upstream.calls.validated_settings import ValidatedCall


class Replier:
    def __init__(self, stock: ServingRender, fast: DirectReply | None) -> None:
        self._serving, self._fast = pausing(stock), fast

    def begin(
        self, request: RenderRequest, parsed: Parsed, run: Run
    ) -> "PausedCall[list[Rendered]] | ValidatedCall":
        if parsed.validated:
            run.used("reply")
            return parsed.validated.call_for(request, parsed.messages)
        if request.only_tokens:
            return TokensCall(tokenize_whole(self._serving, parsed.body))
        if self._fast and "reply" in run.paths and request.api in ("chat", "completion"):
            if not (parsed.body.use_beam_search or parsed.has_odd_settings):
                run.used("reply")
                return PausedCall(self._fast(self._serving, parsed.body, request.want_generation))
            run.stepped_aside("reply", "request")
        return PausedCall(render_whole(self._serving, request, parsed.body))
