"""vLLM's own flags, read by vLLM's own parser."""

import logging
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import NoReturn

from vllm.entrypoints.common.cli_args import (
    init_parser_plugin,
    make_arg_parser,
    validate_api_server_args,
    validate_chat_template,
    validate_reasoning_effort_map,
)
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ...core.errors import FatalError
from .flag_classes import AFFECT_RENDERING, CLASSED, NEED_A_DEVICE, REFUSED

log = logging.getLogger(__name__)


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FatalError(message)


def parse_flags(argv: Sequence[str]) -> tuple[Namespace, Namespace]:
    """The flags as given, and their defaults."""
    parser = make_arg_parser(_Parser())
    flags, defaults = parser.parse_args(list(argv)), parser.parse_args([])
    if flags.model_tag:
        flags.model = flags.model_tag
    elif not flags.config and not any(arg.split("=")[0] == "--model" for arg in argv):
        raise FatalError("no MODEL was given; put its hub name or folder first")
    for name, why in REFUSED.items():
        if vars(flags).get(name) != vars(defaults).get(name):
            raise FatalError(f"{_spelled([name])} is refused: {why}")
    if flags.enable_auto_tool_choice and not flags.tool_call_parser:
        raise FatalError("--enable-auto-tool-choice needs --tool-call-parser")
    init_parser_plugin(flags)
    validate_api_server_args(flags)
    validate_chat_template(flags.chat_template)
    validate_reasoning_effort_map(flags.reasoning_effort_map)
    return flags, defaults


def parse_render_flags(argv: Sequence[str]) -> Namespace:
    flags, defaults = parse_flags(argv)
    given = {name for name, default in vars(defaults).items() if vars(flags)[name] != default}
    if unknown := given - CLASSED:
        log.warning("These flags are new to Tokenside, and may be ignored: %s", _spelled(unknown))
    if engine_only := (given & CLASSED).difference(AFFECT_RENDERING.split()):
        log.info("These flags have no effect on rendering: %s", _spelled(engine_only))
    vars(flags).update(
        {name: vars(defaults)[name] for name in given.intersection(NEED_A_DEVICE.split())}
    )
    return flags


def _spelled(names: Iterable[str]) -> str:
    return " ".join("--" + name.replace("_", "-") for name in sorted(names))
