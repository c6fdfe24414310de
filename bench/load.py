"""`make load`: concurrent calls on one connection, with one worker and with two."""

import asyncio
import statistics
import time

from tests.support.processes import Sidecar
from tokenside.client import AsyncRenderClient

from .contenders import OverGrpc, encoded, folder, python_flags
from .conversations import Conversations
from .render import progress
from .report import table

_OPEN_CALLS = 4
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


if __name__ == "__main__":
    main()
