"""Mistral's output parser, less what it needs only for output. Rendering has it read requests."""

from contextlib import suppress
from typing import Any

from vllm.renderers.online_renderer import OnlineRenderer
from vllm.utils.mistral import is_mistral_tokenizer

from ....core.fast_paths import StepAside
from ..copies import shallow_copy
from ..followed.known_code import require_known

FOLLOWS = {
    "mistral_parser": [
        "vllm.parser.mistral",
        "vllm.parser.engine.streaming_parser_engine:StreamingParserEngine.__init__",
    ],
}


def lighten_parser(online: OnlineRenderer) -> None:
    """Changes `online` and its renderer, which must be copies."""
    if not (online.parser and is_mistral_tokenizer(online.renderer.tokenizer)):
        return
    with suppress(StepAside):  # The parser as it is gives the same answer, more slowly.
        require_known("mistral_parser")
        tokenizer = without_special_tokens(online.renderer.tokenizer)
        online.renderer.get_tokenizer = lambda: tokenizer
        online.parser = _without_json_stream(online.parser)


def without_special_tokens(tokenizer: Any) -> Any:
    """A new parser compiles a pattern for each one, which for Mistral's thousand takes 100 ms."""
    kind = type(tokenizer)
    return shallow_copy(tokenizer, type(kind.__name__, (kind,), {"all_special_tokens": ()}))


def _without_json_stream(stock: Any) -> type:
    """For older tokenizers the parser and ijson hold each other, out of the collector's sight."""

    class Parser(stock):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            for part in (self._tool_parser, self._reasoning_parser):
                if engine := getattr(part, "_parser_engine", None):
                    engine.parse_coro = None

    return Parser
