"""`tokenside diff`: tells why two requests stop sharing a prefix."""

import argparse
import json
import os
from dataclasses import asdict
from typing import TYPE_CHECKING

from ...core.errors import FatalError
from ..options import Flags, pick
from .connect import add_cache_report_flags, hashed_prompts
from .file_args import CITED, split_files
from .saved import Place, Reading, Saved, SavedFile, Unreadable

if TYPE_CHECKING:
    from .misses.prompts import Prompt, Prompts

SUMMARY = "show where and why two requests stop sharing a prefix"
USAGE = "A B (--model MODEL [vLLM's flags] | --server ADDRESS) [--json]"
DESCRIPTION = """\
A and B are files of one request each, or lines of a log as `reuse` cites them: LOG:410, or LOG:1:3
for the third item of line 1. Shows how many tokens and cache blocks they share, the first
difference, and the part of the request that causes it."""
LineAndItem = tuple[int, int]


def add_flags(flags: Flags) -> None:
    add_cache_report_flags(flags)


def run(args: argparse.Namespace, rest: list[str]) -> int:
    files, vllm_args = split_files(rest, 2, 2)
    requests = _requests(files, pick(Reading, args))
    from ..console import Output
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
    console = Output()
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


def _requests(files: list[str], reading: Reading) -> list[Saved]:
    """A log that is cited twice is read once, since it may be a pipe."""
    cited = [_cited(argument) for argument in files]
    found: dict[tuple[str, LineAndItem | None], Saved | Unreadable] = {}
    for name in dict(cited):
        wanted = {place for other, place in cited if other == name}
        found |= {(name, at): one for at, one in _find(SavedFile(name, reading), wanted).items()}
    requests = [found[one] for one in cited]
    for one in requests:
        if isinstance(one, Unreadable):
            raise FatalError(f"{one.place}: {one.problem}")
    return [one for one in requests if isinstance(one, Saved)]


def _cited(argument: str) -> tuple[str, LineAndItem | None]:
    if os.path.exists(argument) or not (match := CITED.fullmatch(argument)):
        return argument, None
    return match[1], (int(match[2]), int(match[3] or 1))


def _find(
    file: SavedFile, wanted: set[LineAndItem | None]
) -> dict[LineAndItem | None, Saved | Unreadable]:
    """None stands for the file's only request."""
    found: dict[LineAndItem | None, Saved | Unreadable] = {}
    for request in file:
        if (
            None in wanted
            and isinstance(found.setdefault(None, request), Saved)
            and request.number > 1
        ):
            raise FatalError(
                f"{file.label} holds more than one request. Name a line, as in LOG:410, "
                "or replay them all with `tokenside reuse`"
            )
        if (place := (request.place.line, request.place.item)) in wanted:
            found[place] = request
        if None not in wanted and found.keys() == wanted:
            break
    for line, item in sorted(filter(None, wanted - found.keys())):
        raise FatalError(
            f"no request begins at {Place(file.label, line, item, request.place.unit)}"
        )
    return found


def _only_prompt(request: Saved, prompts: "Prompts") -> "Prompt":
    if isinstance(rendered := prompts.of(request), str):
        raise FatalError(f"{request.place}: {rendered}")
    if len(rendered) > 1:
        raise FatalError(f"{request.place}: it has {len(rendered)} prompts. Keep one")
    return rendered[0]
