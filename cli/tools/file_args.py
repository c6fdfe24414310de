"""Tells a command's files from the values of vLLM's flags, whose kinds only vLLM knows."""

import argparse
import os
import re

from ...core.errors import FatalError
from ..options import Flags

_SWITCH = re.compile("--(enable|disable|no|trust|enforce|skip|exclude)-|.*-only$")
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".log", ".har", ".gz")
CITED = re.compile(r"(.+?):([0-9]+)(?::([0-9]+))?")
"""A file, a line of it, and perhaps an item of that line."""


def add_reading_flags(flags: Flags) -> None:
    """They are the fields of `Reading`."""
    apis = "chat", "completion", "messages", "responses"
    text = "the API of a body whose url and shape do not tell it"
    flags.add("--api", f"{{{','.join(apis)}}}", text, choices=apis)
    flags.add(
        "--body-path", "KEY.KEY", "where each record has its request, if not in a known place"
    )
    text = "take a logged model name, in which * may stand, for a served one; repeatable"
    flags.add("--map-model", "LOGGED=SERVED", text, type=_pair_of_names, action="append")


def _pair_of_names(text: str) -> tuple[str, str]:
    logged, _, served = text.partition("=")
    if not (logged and served):
        raise argparse.ArgumentTypeError(f"{text!r} is not LOGGED=SERVED")
    return logged, served


def split_files(rest: list[str], least: int, most: int) -> tuple[list[str], list[str]]:
    """Gives the files, and vLLM's flags."""
    files: list[str] = []
    flags: list[str] = []
    for arg in rest:
        name = cited[1] if (cited := CITED.fullmatch(arg)) else arg
        is_value = flags and _is_value(name, flags[-1])
        is_file = name == "-" or not (arg.startswith("-") or is_value)
        (files if is_file else flags).append(arg)
    if not least <= len(files) <= most:
        wanted = "two files" if most == 2 else "one file"
        found = f", not {len(files)}" + f": {', '.join(files)}" * bool(files)
        raise FatalError(f"give {wanted}{found}" + ". Put files before vLLM's flags" * bool(flags))
    return files, flags


def _is_value(arg: str, previous: str) -> bool:
    is_after_flag = previous.startswith("-")
    if is_after_flag and "=" in previous:
        return False
    if arg.endswith(_SUFFIXES):
        return previous in ("--chat-template", "--config")
    if is_after_flag and not _SWITCH.match(previous):
        return True
    return os.path.isdir(arg) or not os.path.exists(arg)
