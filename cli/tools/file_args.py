"""Tells a command's files from the values of vLLM's flags, whose kinds only vLLM knows."""

import os
import re

from ...core.errors import FatalError
from ..options import Flags

_SWITCH = re.compile("--(enable|disable|no|trust|enforce|skip|exclude)-|.*-only$")
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".log", ".gz")


def add_api_flag(flags: Flags) -> None:
    apis = "chat", "completion", "messages", "responses"
    text = "the API of a body whose url and shape do not tell it"
    flags.add("--api", f"{{{','.join(apis)}}}", text, choices=apis)


def split_files(rest: list[str], least: int, most: int) -> tuple[list[str], list[str]]:
    """Gives the files, and vLLM's flags."""
    files: list[str] = []
    flags: list[str] = []
    for arg in rest:
        is_file = arg == "-" or not (arg.startswith("-") or (flags and _is_value(arg, flags[-1])))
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
