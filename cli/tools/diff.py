"""`tokenside diff`: tells why two requests stop sharing a prefix."""

import argparse
import json
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING

from ...core.errors import FatalError
from ...core.requests import Api
from ..options import Flags
from .connect import add_cache_report_flags, hashed_prompts
from .file_args import split_files
from .saved import Saved, SavedFile, Unreadable

if TYPE_CHECKING:
    from .misses.prompts import Prompt, Prompts

SUMMARY = "show where and why two requests stop sharing a prefix"
USAGE = "A B (--model MODEL [vLLM's flags] | --server ADDRESS) [--json]"
DESCRIPTION = """\
A and B are files of one request each. Shows how many tokens and cache blocks they share, the first
difference, and the part of the request that causes it."""


def add_flags(flags: Flags) -> None:
    add_cache_report_flags(flags)


def run(args: argparse.Namespace, rest: list[str]) -> int:
    files, vllm_args = split_files(rest, 2, 2)
    requests = [_only_request(name, args.api) for name in files]
    from rich.console import Console

    from .misses.causes import find_cause
    from .misses.excerpts import excerpts
    from .misses.prompts import common_length
    from .misses.terminal import bar, print_sides

    with hashed_prompts(args, vllm_args) as prompts:
        old, new = (_only_prompt(request, prompts) for request in requests)
        cause = find_cause(old, new, prompts)
        sides = excerpts(old, new, prompts.target) if cause else ()
        block_size = prompts.block_size(new.request)
    tokens = blocks = 0
    if old.lineage == new.lineage:
        tokens = common_length(old.tokens(), new.tokens())
        blocks = common_length(*(one.rendered.block_hashes.low_bits[:] for one in (old, new)))
    lengths = [len(one.rendered.token_ids) for one in (old, new)]

    if args.json:
        result = {
            "shared_tokens": tokens,
            "shared_blocks": blocks,
            "block_size": block_size,
            "tokens": lengths,
            "cause": cause and cause.path,
            "kind": cause and cause.kind,
            "explanation": cause and cause.explanation,
            "context": [asdict(side) for side in sides],
        }
        print(json.dumps(result))
        return 0
    console = Console(highlight=False, soft_wrap=True)
    whole = f"{blocks:,} block{'s' * (blocks != 1)} of {block_size}"
    shared = f"{tokens:,} of {lengths[1]:,} tokens are shared: {whole}"
    console.print(bar(tokens, lengths[1], "green") + shared)
    if cause:
        print_sides(console, cause, list(zip(files, sides, strict=True)))
    elif lengths[0] == lengths[1]:
        console.print("The prompts are the same.")
    else:
        console.print("Nothing is lost: the longer prompt starts with all of the shorter.")
    return 0


def _only_request(name: str, api: Api | None) -> Saved:
    first, *more = islice(file := SavedFile(name, api), 2)
    if isinstance(first, Unreadable):
        raise FatalError(f"{first.where}: {first.problem}")
    if more:
        raise FatalError(f"{file.label} holds more than one request. `tokenside reuse` reads a log")
    return first


def _only_prompt(request: Saved, prompts: "Prompts") -> "Prompt":
    if isinstance(rendered := prompts.of(request), str):
        raise FatalError(f"{request.where}: {rendered}")
    if len(rendered) > 1:
        raise FatalError(f"{request.where}: it has {len(rendered)} prompts. Keep one")
    return rendered[0]
