"""Draws the result of a replay in a terminal."""

from rich.console import Console
from rich.text import Text

from .losses import Loss
from .replay import Replay
from .terminal import bar, print_sides

_MOST_CAUSES, _MOST_SIZES = 8, 8


def draw(console: Console, replay: Replay) -> None:
    sizes = " or ".join(map(str, sorted(replay.block_sizes)))
    head = f"{replay.requests:,} requests, {replay.tokens:,} tokens, in blocks of {sizes}"
    console.print(Text(head + f"; {replay.skipped:,} skipped" * bool(replay.skipped), "bold"))
    console.print()
    served = f"{replay.reused_tokens:,} tokens could come from a cache that never evicts"
    console.print(bar(replay.reused_tokens, replay.tokens, "green") + Text(served, "bold"))
    if replay.reused_tokens or replay.sizes.asked_for:
        _draw_sizes(console, replay)
    losses = replay.losses.ranked()
    for loss in losses[:_MOST_CAUSES]:
        console.print()
        _draw_loss(console, loss, replay.tokens)
    if more := len(losses[_MOST_CAUSES:]):
        console.print(f"\n--json lists {more} more.")
    if not losses:
        console.print("\nThe rest is new text: no change hides text that a cache already had.")


def _draw_sizes(console: Console, replay: Replay) -> None:
    curve, asked_for = replay.sizes.curve(), replay.sizes.asked_for
    largest = [size for size in curve if size != asked_for][-_MOST_SIZES:]
    for size in reversed([size for size in curve if size in (*largest, asked_for)]):
        text = Text(f"{curve[size]:,} from a cache of {size:,} tokens")
        if size == asked_for:
            text = Text(f"{text} (--cache-tokens)", "bold")
        console.print(bar(curve[size], replay.tokens, "green") + text)


def _draw_loss(console: Console, loss: Loss, all_tokens: int) -> None:
    requests = f"{loss.requests:,} request" + "s" * (loss.requests != 1)
    line = bar(loss.tokens, all_tokens, "red") + Text(f"about {loss.tokens:,} lost in {requests}")
    console.print(line)
    print_sides(console, loss.cause, [(side.place.in_file, side.excerpt) for side in loss.example])
