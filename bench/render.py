"""`make bench`: Tokenside, `vllm launch render` and `vllm-rs render` on the same requests."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tests.support import unknown_digests

from .chart import chart
from .contenders import CONTENDERS, OURS, RUST, STOCK, Answer, Contender, tokenside
from .conversations import Conversations
from .report import print_report
from .workloads import MODELS, WORKLOADS, Workload

_ROUNDS = 8  # The servers take turns, so that a slow minute of the machine falls on all alike.
_WARM_UP_REQUESTS = 12
_FOOTPRINTS = {
    "qwen2.5": ("short", "agent", "document"),
    "qwen2.5-vl": ("new_image", "odd_image", "image_chat"),
}
Starters = dict[str, Callable[[str], Contender | None]]


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def measure(
    servers: dict[str, Contender], workload: Workload, chats: list[dict]
) -> dict[str, dict]:
    waits: dict[str, list[float]] = {name: [] for name in servers}
    answers: dict[str, dict[int, Answer]] = {name: {} for name in servers}
    cpu = dict.fromkeys(servers, 0.0)
    size = -(-len(chats) // _ROUNDS)
    for first in range(0, len(chats), size):
        for name, server in servers.items():
            step = workload.stock_takes_one_in if name == STOCK else 1
            numbers = [n for n in range(len(chats))[first : first + size] if n % step == step // 2]
            calls, replies = server.calls(workload, [chats[number] for number in numbers]), []
            server.connect()
            before = sum(server.cpu())
            for call in calls:
                start = time.perf_counter()
                replies += call()
                waits[name].append(time.perf_counter() - start)
            cpu[name] += sum(server.cpu()) - before
            answers[name].update(zip(numbers, map(server.answer, replies), strict=True))
    expected = answers.get(STOCK, {})
    return {
        name: {
            "requests": len(answers[name]),
            "tokens": statistics.mean(len(ids) for ids, _ in answers[name].values()),
            "cpu_ms": cpu[name] / len(answers[name]) * 1e3,
            "median_ms": statistics.median(waits[name]) * 1e3,
            "p99_ms": statistics.quantiles(waits[name], n=100, method="inclusive")[98] * 1e3,
            "other_tokens": _differing(answers[name], expected, 0),
            "other_hashes": _differing(answers[name], expected, 1),
        }
        | ({"other_tokens": 0} if name == RUST and workload.rewrite is not dict else {})
        for name in servers
    }


def _differing(answers: dict[int, Answer], expected: dict[int, Answer], part: int) -> int:
    return sum(answers[number][part] != answer[part] for number, answer in expected.items())


def compare(model: str, names: list[str], starters: Starters) -> dict[str, dict]:
    with ExitStack() as stack:
        progress(f"Starting the servers on {model}")
        servers = {name: server for name, start in starters.items() if (server := start(model))}
        for server in servers.values():
            stack.callback(server.server.stop)
        for server in servers.values():
            server.server.wait_ready()
        source, results = Conversations(), {}
        for name in names:
            progress(f"Running {name}")
            workload = WORKLOADS[name]
            for size in (max(_WARM_UP_REQUESTS, 2 * workload.stock_takes_one_in), workload.size):
                chats = source.chats(workload.conversations, size)
                takers = {k: v for k, v in servers.items() if k != RUST or workload.rust_takes_it}
                results[name] = measure(takers, workload, chats)
            progress(
                ", ".join(f"{who} {row['cpu_ms']:.2f} ms" for who, row in results[name].items())
            )
        return results


def footprint(model: str, starters: Starters) -> dict[str, dict]:
    """Each server alone on the machine: it would share pages of vLLM with another."""
    source, results = Conversations(), {}
    workloads = [WORKLOADS[name] for name in _FOOTPRINTS[model]]
    chats = [chat for one in workloads for chat in source.chats(one.conversations, one.size // 2)]
    for name, start in starters.items():
        progress(f"Starting {name} alone on {model}")
        server = start(model)
        with server.server:
            for call in server.calls(workloads[0], chats):
                call()
            results[name] = {"start_s": server.server.start_seconds, "mb": server.memory_mb()}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, help="these, and no footprint")
    parser.add_argument(
        "--no-stock", action="store_true", help="much quicker, but checks no answer"
    )
    parser.add_argument("--also", type=Path, help="the `tokenside` program of another build")
    parser.add_argument(
        "--unknown-digests",
        action="store_true",
        help="as on a vLLM that has changed all the code that Tokenside follows; without vllm-rs",
    )
    parser.add_argument("--json", type=Path, default=Path(".cache/bench.json"))
    args = parser.parse_args()
    starters = {name: one for name, one in CONTENDERS.items() if name != STOCK or not args.no_stock}
    if args.unknown_digests:
        del starters[RUST]
        starters[OURS] = partial(tokenside, more_flags=unknown_digests.FLAGS)
    if args.also:
        starters["other build"] = partial(tokenside, program=args.also)
    results: dict[str, dict] = {"workloads": {}, "footprint": {}}
    for model in MODELS:
        if names := [name for name in args.only or WORKLOADS if WORKLOADS[name].model == model]:
            results["workloads"] |= compare(model, names, starters)
        if model in _FOOTPRINTS and not args.only:
            results["footprint"][model] = footprint(model, starters)
    args.json.write_text(json.dumps(results, indent=1))
    print_report(results)
    args.json.with_suffix(".svg").write_text(chart(results["workloads"]))
    if any(
        row[OURS]["other_tokens"] or row[OURS]["other_hashes"]
        for row in results["workloads"].values()
    ):
        sys.exit("Tokenside's answers differ from stock vLLM's")


if __name__ == "__main__":
    main()
