"""`make load`: concurrent calls on one connection, with one worker, two, and three models."""

import asyncio
import itertools
import json
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.model_files import ConfigMap
from tests.support.processes import Sidecar
from tokenside.client import AsyncRenderClient

from .contenders import OverGrpc, encoded, folder, python_flags
from .conversations import Conversations
from .render import progress
from .report import table
from .workloads import MODELS

_OPEN_CALLS = 4
_FLEET = {"qwen2.5": "auto", "deepseek-v4": "deepseek_v4", "mistral": "mistral"}
"""With their tokenizer modes."""
_SIZES = {"short": 6000, "agent": 800, "document": 200, "new_image": 120}


async def _waits(address: str, requests: list[bytes]) -> list[float]:
    waits, left = [], iter(requests)

    async def caller() -> None:
        for body in left:
            start = time.perf_counter()
            await client.chat(body)
            waits.append(time.perf_counter() - start)

    async with AsyncRenderClient(address) as client:
        await asyncio.gather(*(caller() for _ in range(_OPEN_CALLS)))
    return waits


def measure(server: OverGrpc, requests: list[bytes]) -> list[float]:
    before, start = server.cpu(), time.perf_counter()
    waits = asyncio.run(_waits(server.server.address, requests))
    seconds = time.perf_counter() - start
    front, *others = (
        (new - old) / len(requests) * 1e3 for new, old in zip(server.cpu(), before, strict=True)
    )
    p99 = statistics.quantiles(waits, n=100)[98] * 1e3
    return [len(requests) / seconds, p99, front, sum(others), sum(others) / front]


def fleet_memory(models: list[str], workloads: dict[str, list[bytes]]) -> list[float]:
    """With two workers: once they are ready, and after the models have shared the text."""
    files = {
        name: {"model": folder(name), "served-model-name": name, "enable-auto-tool-choice": True}
        | {"tool-call-parser": MODELS[name].tool_parser, "tokenizer-mode": _FLEET[name]}
        for name in models
    }
    with TemporaryDirectory() as path:
        flag = ConfigMap(Path(path), **files).flag
        with Sidecar(flag, "--workers", 2) as sidecar:
            server = OverGrpc(sidecar)
            ready = server.memory_mb()
            for name in ("short", "document"):  # Mistral refuses `agent` as Qwen takes it.
                bodies = zip(map(json.loads, workloads[name]), itertools.cycle(models))
                measure(server, [encoded(body | {"model": model}) for body, model in bodies])
            return [sidecar.start_seconds, ready, server.memory_mb()]


def main() -> None:
    source, rows, memory = Conversations(), [], []
    workloads = {name: [*map(encoded, source.chats(name, size))] for name, size in _SIZES.items()}
    for workers in (1, 2):
        progress(f"Running with --workers {workers}")
        with Sidecar(
            folder("qwen2.5-vl"), *python_flags("qwen2.5-vl"), "--workers", workers
        ) as sidecar:
            server = OverGrpc(sidecar)
            rows += ([f"`{n}`", workers, *measure(server, some)] for n, some in workloads.items())
            own = max(worker.memory_full_info().uss for worker in sidecar.workers()) / 1e6
            memory.append([workers, server.memory_mb(), own])
    head = ["Workload", "Workers", "Requests a second", "p99 ms", "Front's CPU ms"]
    table([*head, "Workers' CPU ms", "Workers a front can feed"], sorted(rows))
    table(["Workers", "Memory, MB", "A worker's private memory, MB"], memory)
    fleets = [
        [", ".join(some), *fleet_memory(some, workloads)] for some in (["qwen2.5"], [*_FLEET])
    ]
    table(["Models", "Ready after, s", "Memory then, MB", "After the workloads, MB"], fleets)


if __name__ == "__main__":
    main()
