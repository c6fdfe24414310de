"""`make soak`: 50,000 mixed requests, each checked against stock vLLM, while workers are killed.

No worker is killed in the first half, since a new worker would hide a leak. In the second, other
clients also stall, abandon calls, call with no key and send costly requests.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import aiohttp

from tests.support.bodies import calls, chat, look, picture, prose, result, tool
from tests.support.pair import ROUTES
from tests.support.processes import Sidecar, wait_for
from tests.support.typed import to_typed
from tokenside.client import AsyncRenderClient, CallError
from tokenside.core.settings import ServerSettings

from .contenders import Answer, Contender, folder, python_flags, stock
from .conversations import MODEL_NAME
from .forms import as_anthropic, as_responses
from .nuisance import MemoryCap, Nuisance
from .render import progress
from .report import table

_CLIENTS = 8
_REPEATS = 5
_MEMORY_CAP_MB = 3 << 10
_FORMS = {"chat": dict, "messages": as_anthropic, "responses": as_responses}
Case = tuple[str, dict, Answer | None]


def distinct_bodies(count: int, chance: random.Random) -> Iterator[tuple[str, dict]]:
    """Each with its API."""

    def words(size: int) -> str:
        start = chance.randrange(len(prose()) - size)
        return f"{chance.getrandbits(32)} {prose()[start : start + size]}"

    history: list = []
    system, api = {"role": "system", "content": words(2500)}, "chat"
    for number in range(count):
        if number % 10 < 5:
            yield "chat", chat(words(chance.randrange(20, 3000)))
        elif number % 10 < 8:
            if not 0 < len(history) < 16:
                history, api = [words(200)], chance.choice(list(_FORMS))
            elif chance.random() < 0.2:
                history[-1] = result(0, words(900))
            history += [calls(json.dumps({"city": words(20)})), result(0, words(1500))]
            body = chat(system, *history, tools=[tool()], model=MODEL_NAME, max_tokens=9)
            yield api, _FORMS[api](body)
        elif number % 10 < 9:
            size = chance.randrange(30, 400), chance.randrange(30, 400)
            yield (
                "chat",
                look(
                    picture(size, kind=chance.choice(["jpeg", "png", "webp", "gif"]), seed=number)
                ),
            )
        else:
            yield (
                "chat",
                chat(words(100), temperature=-1) if number % 20 < 10 else chat(words(9000)),
            )


class Soak:
    def __init__(self, sidecar: Sidecar, cases: list[Case]) -> None:
        self.sidecar, self.chance, self.reader = sidecar, random.Random(1), Contender(sidecar)
        self.queue = [case for _ in range(_REPEATS) for case in cases]
        self.total, self.counts = len(self.queue), Counter()
        self.memory: list[tuple[int, float]] = []
        self.slowest_health = 0.0
        self.nuisance = Nuisance(sidecar)
        self._digests: dict[int, int] = {}
        self._measuring = asyncio.Lock()

    async def run(self) -> None:
        async with (
            AsyncRenderClient(self.sidecar.address) as self.client,
            aiohttp.ClientSession(f"http://127.0.0.1:{self.sidecar.port}") as self.http,
        ):
            others = [asyncio.create_task(job()) for job in (self._kill, self._cancel, self._probe)]
            await asyncio.gather(*(self._send_all() for _ in range(_CLIENTS)))
            for task in others:
                task.cancel()

    async def _send_all(self) -> None:
        while self.queue:
            api, body, expected = self.queue.pop(0)
            if (sent := self.total - len(self.queue)) % (self.total // 10) == 0:
                async with self._measuring:
                    self.memory.append((sent, await asyncio.to_thread(self.reader.memory_mb)))
                if sent == self.total // 2:
                    self.nuisance.start()
                progress(f"{sent} requests: {dict(self.counts)}")
            try:
                self.counts["right" if await self._send(api, body) == expected else "wrong"] += 1
            except (CallError, aiohttp.ClientError) as error:
                progress(f"Lost: {error}")
                self.counts["lost"] += 1

    async def _send(self, api: str, body: dict) -> Answer | None:
        way = self.chance.choice(["json", "typed", "hashes", "http"])
        if way == "http":
            async with self.http.post(ROUTES[api], json=body) as reply:
                if reply.status == 400:
                    return None
                reply.raise_for_status()
                return self.reader.answer(await reply.read())
        try:
            request = to_typed(body) if (way, api) == ("typed", "chat") else body
            options = {"block_hashes": {"block_size": 16}} if way == "hashes" else {}
            prompt = await getattr(self.client, api)(request, **options)
        except CallError as error:
            if error.reason == "INVALID_REQUEST":
                return None
            raise
        if options:  # Whichever worker gives them, from whichever earlier request.
            digests = hash(tuple(prompt.block_hashes.digests))
            if self._digests.setdefault(id(body), digests) != digests:
                return [], []
        return prompt.token_ids[:], [feature.hash for feature in prompt.features]

    async def _kill(self) -> None:
        while True:
            await asyncio.sleep(self.chance.uniform(0.5, 4))
            if self._measuring.locked():
                continue
            if len(self.queue) < self.total // 2 and (workers := self.sidecar.workers()):
                self.chance.choice(workers).kill()
                self.counts["workers killed"] += 1

    async def _cancel(self) -> None:
        while self.queue:
            with suppress(TimeoutError, CallError):
                self.counts["extra calls cut short"] += 1
                api, body, _ = self.chance.choice(self.queue)
                await asyncio.wait_for(getattr(self.client, api)(body), 0.002)
            await asyncio.sleep(0.05)

    async def _probe(self) -> None:
        while True:
            start = time.monotonic()
            async with self.http.get("/health") as reply:
                self.counts["unhealthy"] += reply.status != 200
            self.slowest_health = max(self.slowest_health, time.monotonic() - start)
            await asyncio.sleep(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=50_000)
    count = parser.parse_args().requests // _REPEATS
    model, cases = "qwen2.5-vl", []
    progress(f"Asking stock vLLM for {count} answers")
    reference = stock(model)
    with reference.server as server:
        for api, body in distinct_bodies(count, random.Random(0)):
            status, reply = server.post(ROUTES[api], body)
            answer = reference.answer(json.dumps(reply)) if status == 200 else None
            cases.append((api, body, answer))
    own = ("--workers", "2", "--cache-mb", "16", "--client-timeout", "10")
    with Sidecar(folder(model), *python_flags(model), *own) as sidecar:
        soak, cap = Soak(sidecar, cases), MemoryCap(sidecar, _MEMORY_CAP_MB)
        cap.start()
        asyncio.run(soak.run())
        soak.nuisance.done.set()
        soak.nuisance.join()
        cap.done.set()
        wait_for(lambda: not sidecar.metrics()["tokenside_queue_bytes"], 60, "an empty budget")
        soak.memory.append((soak.total + 1, soak.reader.memory_mb()))
    counts = {"wrong": 0, "lost": 0} | soak.counts | soak.nuisance.counts
    table(["Outcome", "Count"], sorted(counts.items()))
    table(["After requests", "Memory, MB"], soak.memory)
    print(f"Slowest health check: {soak.slowest_health * 1e3:.0f} ms")
    print(f"Most memory: {cap.peak_mb:.0f} MB ({cap.at_the_peak}), under a cap of {_MEMORY_CAP_MB}")
    budget_mb = ServerSettings().budget_bytes / 1e6
    print(
        f"The front grew by {cap.front_growth_mb:.0f} MB at most, with a budget of {budget_mb:.0f}"
    )
    growth = max(mb for _, mb in soak.memory[2:5]) / soak.memory[1][1]
    is_bounded = growth <= 1.05 and cap.front_growth_mb <= budget_mb
    if soak.counts["right"] != soak.total or soak.counts["unhealthy"] or not is_bounded:
        sys.exit("The soak failed")


if __name__ == "__main__":
    main()
