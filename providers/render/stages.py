"""The stages that take the place of vLLM's renderer while the `inline` fast path is on."""

from vllm.entrypoints.scale_out.render.serving import ServingRender

from ..media.named_media import NamedMedia
from .converse import Converser
from .fast.build import FastPaths
from .lay_out import LayoutStage
from .reply import Replier
from .template import Templater
from .tokenize import Tokenizer


class Stages:
    def __init__(self, stock: ServingRender, named: NamedMedia | None, fast: FastPaths) -> None:
        online, renderer = stock.online_renderer, stock.online_renderer.renderer
        self.converser = Converser(online, fast.turns)
        self.templater = Templater(online, fast.template)
        self.tokenizer = Tokenizer(renderer, fast.texts)
        self.layout = LayoutStage(renderer, named, fast.layout)
        self.replier = Replier(stock, fast.reply)
