"""Prints the benchmark's results as Markdown tables."""

from collections.abc import Iterable, Sequence

from .contenders import OURS


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for cells in (head, ["---"] * len(head), *rows):
        print("| " + " | ".join(map(_cell, cells)) + " |")
    print()


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.{1 if value >= 10 else 2}f}"
    return str(value)


def _answers(row: dict) -> str:
    counts = {what: row[f"other_{what}"] for what in ("tokens", "hashes")}
    differences = [f"other {what} in {n} of {row['requests']}" for what, n in counts.items() if n]
    return ", ".join(differences) or "same"


def print_report(results: dict) -> None:
    table(
        ["Workload", "Server", "CPU ms", "× Tokenside's", "Median ms", "p99 ms", "Answers"],
        (
            [
                f"`{workload}`, {row['tokens']:,.0f} tokens" if index == 0 else "",
                name,
                row["cpu_ms"],
                row["cpu_ms"] / rows[OURS]["cpu_ms"],
                row["median_ms"],
                row["p99_ms"],
                _answers(row),
            ]
            for workload, rows in results["workloads"].items()
            for index, (name, row) in enumerate(rows.items())
        ),
    )
    if results["footprint"]:
        table(
            ["Model", "Server", "Ready after, s", "Memory, MB"],
            (
                [model, name, row["start_s"], row["mb"]]
                for model, rows in results["footprint"].items()
                for name, row in rows.items()
            ),
        )
