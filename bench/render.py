"""`make bench`: Tokenside, `vllm launch render` and `vllm-rs render` on the same requests."""

import argparse
import json
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from .chart import chart
from .contenders import CONTENDERS, OURS, OURS_HTTP, STOCK, Answer, Contender, folder
from .report import print_report
from .workloads import BATCHED, IMAGES, SIZES, TEXT, Workloads

MODELS = {"qwen2.5": TEXT, "qwen2.5-vl": IMAGES}
_ROUNDS = 4  # The servers take turns, so that a slow minute of the machine falls on all alike.


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def measure(servers: dict[str, Contender], requests: list[bytes], batched: bool) -> dict[str, dict]:
    waits: dict[str, list[float]] = {name: [] for name in servers}
    answers: dict[str, list[Answer]] = {name: [] for name in servers}
    cpu = dict.fromkeys(servers, 0.0)
    size = -(-len(requests) // _ROUNDS)
    for first in range(0, len(requests), size):
        for name, server in servers.items():
            server.connect()
            replies, before = [], sum(server.cpu())
            start = time.perf_counter()
            for some in server.calls(requests[first : first + size], batched):
                waits[name].append(time.perf_counter() - start)
                replies += some
                start = time.perf_counter()
            cpu[name] += sum(server.cpu()) - before
            answers[name] += map(server.answer, replies)
    return {
        name: {
            "requests": len(requests),
            "tokens": statistics.mean(len(ids) for ids, _ in answers[name]),
            "cpu_ms": cpu[name] / len(requests) * 1e3,
            "median_ms": statistics.median(waits[name]) * 1e3,
            "p99_ms": statistics.quantiles(waits[name], n=100, method="inclusive")[98] * 1e3,
            "other_tokens": _differing(answers[name], answers[STOCK], 0),
            "other_hashes": _differing(answers[name], answers[STOCK], 1),
        }
        for name in servers
    }


def _differing(answers: list[Answer], expected: list[Answer], part: int) -> int:
    return sum(one[part] != other[part] for one, other in zip(answers, expected, strict=True))


def compare(model: str, workloads: list[str], source: Workloads) -> dict[str, dict]:
    with ExitStack() as stack:
        progress(f"Starting the servers on {model}")
        servers = {name: start(folder(model)) for name, start in CONTENDERS.items()}
        for server in servers.values():
            stack.callback(server.server.stop)
        for server in servers.values():
            server.server.wait_ready()
        results = {}
        for workload in workloads:
            progress(f"Running {workload}")
            for size in (12, SIZES[workload]):  # The first is a warm-up, on other requests.
                requests = source.requests(workload, size)
                results[workload] = measure(servers, requests, workload == BATCHED)
        return results


def footprint(model: str, source: Workloads) -> dict[str, dict]:
    """Each server alone on the machine: it would share pages of vLLM with another."""
    requests = [body for name in MODELS[model] for body in source.requests(name, SIZES[name] // 2)]
    results = {}
    for name, start in CONTENDERS.items():
        if name != OURS_HTTP:
            progress(f"Starting {name} alone on {model}")
            server = start(folder(model))
            with server.server:
                for body in requests:
                    server.send(body)
                results[name] = {"start_s": server.server.start_seconds, "mb": server.memory_mb()}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=SIZES, help="these workloads, and no footprint"
    )
    parser.add_argument("--json", type=Path, default=Path(".cache/bench.json"))
    args = parser.parse_args()
    source, results = Workloads(), {"workloads": {}, "footprint": {}}
    for model, workloads in MODELS.items():
        if chosen := [name for name in workloads if name in (args.only or SIZES)]:
            results["workloads"] |= compare(model, chosen, source)
        if not args.only:
            results["footprint"][model] = footprint(model, source)
    args.json.write_text(json.dumps(results, indent=1))
    print_report(results)
    args.json.with_suffix(".svg").write_text(chart(results["workloads"]))
    rows = [row[name] for row in results["workloads"].values() for name in (OURS, OURS_HTTP)]
    if any(row["other_tokens"] or row["other_hashes"] for row in rows):
        sys.exit("Tokenside's answers differ from stock vLLM's")


if __name__ == "__main__":
    main()
