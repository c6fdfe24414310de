"""Builds the fast paths. One that cannot be imported or built stays off, and says why."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from vllm.entrypoints.scale_out.render.serving import ServingRender

from ....core.fast_paths import LAYOUT_PATHS, StepAside
from ....core.results import Rendered
from ....core.settings import RenderSettings
from ...loading.optional import cannot_build
from ...upstream.followed.known_code import require_known
from ..memory.conversation_cache import ConversationCache
from .known_blocks import KnownBlocks

if TYPE_CHECKING:
    from ..template import FastTemplate
    from .history.known_turns import KnownTurns
    from .history.reader import HistoryReader
    from .media.layout import MediaLayout
    from .tokens.text_tokenizer import TextTokenizer

T = TypeVar("T")
DirectReply = Callable[[Any, Any, bool], Coroutine[Any, Any, list[Rendered]]]


class FastPaths:
    def __init__(
        self, stock: ServingRender, settings: RenderSettings, conversations: ConversationCache
    ) -> None:
        self._stock, self._online = stock, stock.online_renderer
        self._settings, self._conversations = settings, conversations
        self.off: dict[str, str] = {}
        """The fast paths that were not built, each with its reason."""
        self.texts = self.build("tokenizer", self._text_tokenizer)
        self.reply = self.build("reply", self._reply)
        self.template = self.build("template", self._template)
        history = self.build("history", self._history)
        self.reader: HistoryReader | None = history[0] if history else None
        self.turns: KnownTurns | None = history[1] if history else None
        self._media_layout: MediaLayout | None = None
        layouts = [
            self.build(path, partial(self._layout, one)) for one, path in LAYOUT_PATHS.items()
        ]
        self.layout = next(filter(None, layouts), None)
        self.blocks = self.build("block_hashes", self._blocks)

    def build(self, path: str, import_and_build: Callable[[], T]) -> T | None:
        if not self._settings.fast_paths:
            self.off[path] = "--no-fast-paths"
            return None
        try:
            if path != "tokenizer":  # Every other path is a part of `inline`.
                require_known("inline")
            return import_and_build()
        except Exception as error:
            self.off[path] = cannot_build(error)
        return None

    def _text_tokenizer(self) -> "TextTokenizer":
        from .tokens.text_tokenizer import TextTokenizer

        return TextTokenizer(self._online.renderer.tokenizer)

    def _reply(self) -> DirectReply:
        require_known("reply")
        from ...upstream.calls.direct_reply import render_directly

        if self._online.model_config.is_encoder_decoder:
            raise StepAside("the model has an encoder")
        return render_directly

    def _template(self) -> "FastTemplate":
        from ...upstream.conversations.conversation import encoder_of

        if (encoder := encoder_of(self._online)) is None:
            raise StepAside("the model applies its template in its own way")
        require_known(f"template/{encoder}")
        match encoder:
            case "jinja":
                from .templates.jinja import JinjaTemplate

                return JinjaTemplate(self._stock)
            case "deepseek":
                from .templates.deepseek import DeepSeekTemplate

                return DeepSeekTemplate(self._online, self.texts.native if self.texts else None)
            case "harmony":
                from .templates.harmony import HarmonyTemplate

                return HarmonyTemplate(self._online)
            case "mistral":
                from .templates.mistral import MistralTemplate

                return MistralTemplate(self._online)
            case "piecewise":
                from .templates.piecewise import PiecewiseTemplate

                return PiecewiseTemplate(self._online)

    def _history(self) -> "tuple[HistoryReader, KnownTurns | None]":
        require_known("history")
        from ...upstream.conversations.conversation import GIVEN_TURNS, encoder_of
        from .history.known_turns import KnownTurns
        from .history.reader import HistoryReader

        if self._online.model_config.enable_prompt_embeds:
            raise StepAside("a message may hold embeddings")
        if (encoder := encoder_of(self._online)) == "harmony":
            require_known(
                "template/harmony"
            )  # Its prompt is made in steps even with no `template`.
        turns = KnownTurns(self._online.renderer) if encoder in GIVEN_TURNS else None
        return HistoryReader(self._stock, self._settings, self._conversations), turns

    def _blocks(self) -> KnownBlocks:
        require_known("block_hashes")
        from ...upstream.blocks import block_hasher  # noqa: F401  Without it there is nothing to resume.

        return KnownBlocks()

    def _layout(self, modality: str) -> "MediaLayout":
        """One object serves all modalities."""
        if self._online.renderer.mm_processor is None:
            raise StepAside("the model takes only text")
        require_known("layout")
        from .media.layout import MediaLayout

        limits, cache_bytes = self._settings.limits, self._settings.cache_bytes("layouts")
        if self._media_layout is None:
            self._media_layout = MediaLayout(self._online.renderer, limits, cache_bytes)
        return self._media_layout.take(modality)
