"""`tokenside reuse`: how much of a log a prefix cache could serve, and what loses the rest."""

import argparse
import json
import sys
import time
from dataclasses import asdict
from tempfile import TemporaryFile
from typing import TYPE_CHECKING

from ...core.errors import FatalError
from ...core.requests import Json
from ..options import Flags, bounded, pick
from .connect import add_cache_report_flags, hashed_prompts
from .file_args import split_files
from .problems import Problems
from .saved import Reading, SavedFile

if TYPE_CHECKING:
    from .misses.losses import Loss
    from .misses.replay import Replay

SUMMARY = "replay a log, and rank the causes of its cache misses"
USAGE = "LOG (--model MODEL [vLLM's flags] | --server ADDRESS) [--json]"
DESCRIPTION = """\
Replays LOG (- for standard input) in order, against one prefix cache. Shows the share of tokens
that caches of several sizes could serve, and the causes that lose the most, each with an example.
Exits with 1, after the report, if a line was unreadable or refused."""
_SECONDS_BETWEEN_PROGRESS_LINES = 10


def add_flags(flags: Flags) -> None:
    add_cache_report_flags(flags)
    text = "the size of the engine's KV cache, as its log gives it (default: it never evicts)"
    flags.add("--cache-tokens", "N", text, type=bounded(_whole_number, 1))


def run(args: argparse.Namespace, rest: list[str]) -> int:
    (name,), vllm_args = split_files(rest, 1, 1)
    log = SavedFile(name, pick(Reading, args))
    from ..console import Output
    from .misses.chart import draw
    from .misses.replay import Replay

    with hashed_prompts(args, vllm_args) as prompts:
        try:
            with TemporaryFile() as scratch, Problems() as problems:
                replay = Replay(prompts, scratch, problems, args.cache_tokens)
                _run_with_progress(replay, log)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise FatalError(f"cannot read the log, or write to TMPDIR: {error}") from None
    if not replay.requests:
        raise FatalError(f"no request of {log.label} could be rendered")
    if args.json:
        curve = replay.sizes.curve()
        result = {
            "requests": replay.requests,
            "skipped": replay.skipped,
            "left_out": replay.left_out,
            "other_counts": replay.other_counts,
            "tokens": replay.tokens,
            "reused_tokens": curve.get(args.cache_tokens, replay.reused_tokens),
            "cache_tokens": args.cache_tokens,
            "cache_sizes": [{"cache_tokens": n, "reused_tokens": curve[n]} for n in curve],
            "causes": [_plain(loss) for loss in replay.losses.ranked()],
        }
        print(json.dumps(result))
    else:
        draw(Output(), replay)
    return int(bool(replay.skipped))


def _whole_number(text: str) -> int:
    """vLLM's log writes it with commas."""
    return int(text.replace(",", ""))


def _run_with_progress(replay: "Replay", log: SavedFile) -> None:
    from rich.progress import Progress

    from ..console import Output

    console, last_line = Output(stderr=True), time.monotonic()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Replaying", total=log.size)
        for _ in replay.run(log):
            share = replay.reused_tokens / max(replay.tokens, 1)
            text = f"{replay.requests:,} requests, {share:.0%} reused"
            progress.update(task, completed=log.bytes_read, description=text)
            if progress.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_PROGRESS_LINES:
                last_line = time.monotonic()
                print(text, file=sys.stderr)


def _plain(loss: "Loss") -> Json:
    example = [
        {"line": side.place.line, "item": side.place.item, "custom_id": side.custom_id}
        | asdict(side.excerpt)
        for side in loss.example
    ]
    return {
        "cause": loss.cause.path,
        "kind": loss.cause.kind,
        "explanation": loss.cause.explanation,
        "lost_tokens": loss.tokens,
        "requests": loss.requests,
        "example": example,
    }
