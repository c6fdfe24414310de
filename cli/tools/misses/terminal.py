"""The pieces of a report that `diff` and `reuse` share."""

from rich.console import Console
from rich.text import Text

from ....core.errors import printable
from .excerpts import Excerpt
from .kinds import Cause

_BAR_WIDTH = 20


def bar(part: int, whole: int, colour: str) -> Text:
    share = part / whole if whole else 0
    filled = round(share * _BAR_WIDTH)
    return Text.assemble(
        ("█" * filled, colour), ("░" * (_BAR_WIDTH - filled), "dim"), f" {share:6.1%}  "
    )


def print_sides(console: Console, cause: Cause, sides: list[tuple[str, Excerpt]]) -> None:
    console.print(Text(printable(f"{cause.path}: {cause.explanation}"), "bold"))
    labels = [printable(label) for label, _ in sides]
    for label, (_, excerpt) in zip(labels, sides, strict=True):
        console.print(Text(f"  {label:{max(map(len, labels))}}  ") + excerpt.styled())
