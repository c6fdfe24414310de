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


def _differences(row: dict) -> str:
    return " and ".join(what for what in ("tokens", "hashes") if row[f"other_{what}"])


def _peer(row: dict | None, ours: dict) -> str:
    if row is None:
        return ""
    other = f", other {_differences(row)}" if _differences(row) else ""
    return f"{_cell(row['cpu_ms'])} ({_cell(row['cpu_ms'] / ours['cpu_ms'])}×){other}"


def print_report(results: dict) -> None:
    workloads = results["workloads"]
    peers = list({name: None for rows in workloads.values() for name in rows if name != OURS})
    table(
        ["Workload", "Tokens", "Tokenside", *peers, "Tokenside's median ms", "p99 ms"],
        (
            [
                f"`{workload}`",
                f"{rows[OURS]['tokens']:,.0f}",
                _cell(rows[OURS]["cpu_ms"]) + ", WRONG" * bool(_differences(rows[OURS])),
                *(_peer(rows.get(name), rows[OURS]) for name in peers),
                rows[OURS]["median_ms"],
                rows[OURS]["p99_ms"],
            ]
            for workload, rows in workloads.items()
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
