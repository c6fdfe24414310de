"""Builds the stages' fast forms. One that cannot be imported or built stays off, and says why."""

from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from vllm.renderers.online_renderer import OnlineRenderer

from ...core.fast_paths import StepAside
from ...core.results import Rendered
from ...core.settings import RenderSettings
from ..loading.optional import cannot_build

if TYPE_CHECKING:
    from .fast.image_layout import ImageLayout
    from .fast.known_messages import KnownMessages
    from .fast.known_turns import KnownTurns
    from .fast.template import DirectTemplate
    from .fast.tokenizer import FastTokenizer

T = TypeVar("T")
DirectReply = Callable[[Any, Any, bool], Coroutine[Any, Any, list[Rendered]]]


class FastForms:
    def __init__(self, online: OnlineRenderer, settings: RenderSettings) -> None:
        self._online, self._settings = online, settings
        self.off: dict[str, str] = {}
        """The fast paths that were not built, each with its reason."""
        self.tokenizer = self.build("tokenizer", self._tokenizer)
        self.reply = self.build("reply", self._reply)
        self.template = self.build("template", self._template)
        history = self.build("history", self._history)
        self.messages: KnownMessages | None = history[0] if history else None
        self.turns: KnownTurns | None = history[1] if history else None
        self.layout = self.build("image_layout", self._layout)

    def build(self, path: str, import_and_build: Callable[[], T]) -> T | None:
        if not self._settings.fast_paths:
            self.off[path] = "--no-fast-paths"
            return None
        try:
            return import_and_build()
        except StepAside as reason:
            self.off[path] = str(reason)
        except Exception as error:
            self.off[path] = cannot_build(error)
        return None

    def _tokenizer(self) -> "FastTokenizer":
        from .fast.tokenizer import FastTokenizer

        return FastTokenizer(self._online.renderer, self._settings.cache_bytes("segments"))

    def _reply(self) -> DirectReply:
        from ..upstream.direct_reply import render_directly

        if self._online.model_config.is_encoder_decoder:
            raise StepAside("the model has an encoder")
        return render_directly

    def _template(self) -> "DirectTemplate":
        from .fast.template import DirectTemplate

        return DirectTemplate(self._online)

    def _history(self) -> "tuple[KnownMessages, KnownTurns]":
        from .fast.known_messages import KnownMessages
        from .fast.known_turns import KnownTurns

        cache_bytes = self._settings.cache_bytes("messages")
        return KnownMessages(self._settings.limits, cache_bytes), KnownTurns(self._online)

    def _layout(self) -> "ImageLayout":
        from .fast.image_layout import ImageLayout

        limits, cache_bytes = self._settings.limits, self._settings.cache_bytes("layouts")
        return ImageLayout(self._online.renderer, limits, cache_bytes)
