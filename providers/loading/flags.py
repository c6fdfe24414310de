"""vLLM's own flags, read by vLLM's own parser."""

import logging
import re
from argparse import Namespace
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from tempfile import NamedTemporaryFile
from typing import NoReturn

import yaml  # type: ignore[import-untyped]
from vllm.entrypoints.cli.launch import LaunchSubcommand, RenderSubcommand
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ...core.errors import FatalError
from ...core.model_files import NO_FILE, ModelFile
from ...core.requests import Json
from .flag_classes import AFFECT_RENDERING, CLASSED, LISTENERS, NEED_A_DEVICE, REFUSED

log = logging.getLogger(__name__)


class _Parser(FlexibleArgumentParser):
    known_flags: Sequence[str] = ()

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments"):
            for flag in re.findall(r"(?<!\S)--[\w-]+", message)[:1]:
                for near in get_close_matches(flag, self.known_flags, 1):
                    message += f". Did you mean {near}?"
        raise FatalError(message)


def parse_flags(
    argv: Sequence[str], config: ModelFile = NO_FILE, own_flags: Sequence[str] = ()
) -> tuple[Namespace, Namespace]:
    """The flags as given, and their defaults. The command line wins over the file."""
    RenderSubcommand.add_cli_args(parser := _Parser())
    parser.set_defaults(enable_prompt_tokens_details=None)  # Not given differs from switched off.
    defaults, model, settings = parser.parse_args([]), config.model(argv), config.settings()
    parser.known_flags = [*own_flags, *(_spelled([name]) for name in vars(defaults))]
    hash_model = settings.pop("hash-model", None)
    rest = argv[1:] if argv and argv[0] == model else argv
    flags = parser.parse_args([*_as_flags(parser, config.name, settings), *rest])
    if flags.model_tag and rest is not argv:
        raise FatalError(f"unrecognized arguments: {flags.model_tag}")
    flags.model, flags.hash_model = flags.model_tag or model, hash_model
    if not flags.model:
        raise FatalError("no MODEL was given; give a hub name or a folder")
    for name, why in REFUSED.items():
        if vars(flags).get(name) != vars(defaults).get(name):
            raise FatalError(f"{_spelled([name])} is refused: {why}")
    if flags.enable_auto_tool_choice and not flags.tool_call_parser:
        raise FatalError("--enable-auto-tool-choice needs --tool-call-parser")
    LaunchSubcommand().validate(flags)
    _load_parsers(flags)
    return flags, defaults


def parse_render_flags(
    argv: Sequence[str], config: ModelFile, own_flags: Sequence[str]
) -> Namespace:
    flags, defaults = parse_flags(argv, config, own_flags)
    given = {name for name, default in vars(defaults).items() if vars(flags)[name] != default}
    if unknown := given - CLASSED:
        log.warning("These flags are new to Tokenside, and may be ignored: %s", _spelled(unknown))
    if engine_only := (given & CLASSED).difference(AFFECT_RENDERING.split()):
        log.info("These flags have no effect on rendering: %s", _spelled(engine_only))
    vars(flags).update(
        {name: vars(defaults)[name] for name in given.intersection(NEED_A_DEVICE.split())}
    )
    return flags


def _load_parsers(flags: Namespace) -> None:
    if flags.tool_parser_plugin:
        ToolParserManager.import_tool_parser(flags.tool_parser_plugin)
    if flags.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(flags.reasoning_parser_plugin)
    if flags.enable_auto_tool_choice:  # vLLM's error for an unknown name lists the known ones.
        ToolParserManager.get_tool_parser(flags.tool_call_parser)


def _as_flags(parser: _Parser, file_name: str, settings: Json) -> list[str]:
    rest = {key: value for key, value in settings.items() if key.replace("-", "_") not in LISTENERS}
    if addresses := [
        key for key in ("host", "port", "uds", "grpc", "grpc-port") if key in settings
    ]:
        log.info("%s: skipping the engine's own address: %s", file_name, " ".join(addresses))
    if not rest:
        return []
    with NamedTemporaryFile("w", suffix=".yaml") as file:  # vLLM reads only a file.
        yaml.safe_dump(rest, file, sort_keys=False)
        file.flush()
        return parser.load_config_file(file.name)


def _spelled(names: Iterable[str]) -> str:
    return " ".join("--" + name.replace("_", "-") for name in sorted(names))
