"""A model's own encoder, run on the whole chat, with the IDs of each known piece of text."""

from array import array
from sys import getsizeof
from typing import Any

from vllm.renderers.online_renderer import OnlineRenderer

from .....core.packed_ids import pack
from .....core.requests import Json
from ....upstream.calls.paused_call import PromptSpec
from ....upstream.conversations.conversation import Conversation
from ....upstream.encoders.piecewise import encoding_through
from ....upstream.stock.refusals import blaming_the_request
from ...long_text import PromptEncoder, context_of
from ...memory.memo import Memo
from ...memory.plain_data import exact_bytes
from ...parsed import Parsed
from ...run import Run


class PiecewiseTemplate:
    _memo: Memo
    _bounds: PromptEncoder
    """These two are those of the request under way."""

    def __init__(self, online: OnlineRenderer) -> None:
        self._stock = online.renderer.tokenizer
        self._renderer = encoding_through(online.renderer, self._encode)

    def render(
        self, spec: PromptSpec, _: Conversation | None, parsed: Parsed, run: Run
    ) -> Json | None:
        if parsed.may_wait:
            return None
        messages = parsed.messages_for_vllm(spec)
        context = context_of(spec.tokenize_params)
        self._bounds = PromptEncoder(self._roughly, context, run.media, run.count_limit)
        try:
            with Memo(parsed.cached, self) as self._memo, blaming_the_request():
                prompt = self._renderer.render_messages(messages, spec.chat_params)[1]
            run.report.caches.append(("template", *self._memo.hits_and_misses()))
        finally:
            del self._memo, self._bounds
        return prompt

    def _roughly(self, text: str) -> bytes:
        """Good enough to tell that a text is far too long."""
        return pack(self._stock(text, add_special_tokens=False).input_ids)

    def _encode(self, method: Any, *arguments: Any, **options: Any) -> Any:
        """A call with anything but plain data, or whose result is no list, is not remembered."""
        if "return_tensors" in options or not (call := exact_bytes((arguments, options))):
            return method(*arguments, **options)

        def encode(_: object) -> tuple[bytes, int]:
            for text in [one for one in (*arguments, *options.values()) if type(one) is str]:
                self._bounds.check(text)
            with blaming_the_request():
                ids = pack(method(*arguments, **options))
            self._bounds.made_slowly(ids)
            return ids, len(ids) + getsizeof(call)

        return array("I", self._memo.one((method.__name__, call), encode)).tolist()
