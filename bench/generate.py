"""`make bench-engine`: tokens a second from the generation service, and from `AsyncLLM` itself."""

import argparse
import asyncio
import os
import secrets
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from tests.support.engines import ONE_THREAD, Generator
from tests.support.folders import SMOLLM
from tokenside.client import AsyncGenerationClient
from tokenside.providers.loading.environment import prepare_for_generating
from tokenside.v1.prompt_pb2 import RenderedPrompt

from .render import progress
from .report import table

_PROMPT = list(range(1000, 1032))
_SAMPLING = {"temperature": 0, "max_tokens": 24, "logit_bias": {2: -100}}  # 2 ends an answer.
Stream = Callable[[], Awaitable[list[int]]]


def start_directly() -> Any:
    os.environ.update(ONE_THREAD)
    prepare_for_generating()
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.async_llm import AsyncLLM

    args = AsyncEngineArgs(SMOLLM, dtype="float32", enforce_eager=True)
    return AsyncLLM.from_engine_args(args, usage_context=UsageContext.OPENAI_API_SERVER)


async def direct(llm: Any) -> list[int]:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    params = SamplingParams(**_SAMPLING, output_kind=RequestOutputKind.DELTA)
    prompt = {"type": "token", "prompt_token_ids": _PROMPT}
    outputs = llm.generate(prompt, params, secrets.token_hex(8))
    return [token async for output in outputs for token in output.outputs[0].token_ids]


async def served(client: AsyncGenerationClient) -> list[int]:
    replies = client.generate(RenderedPrompt(token_ids=_PROMPT), **_SAMPLING)
    return [t async for reply in replies for choice in reply.choices for t in choice.token_ids]


async def compare(ways: list[Stream], streams: int, rounds: int) -> list[float]:
    """Each way's median speed. They take turns, so that a slow minute falls on both."""
    speeds: list[list[float]] = [[] for _ in ways]
    answers = set()
    for _ in range(rounds + 1):  # The first is a warm-up.
        for way, seen in zip(ways, speeds, strict=True):
            start = time.perf_counter()
            results = await asyncio.gather(*(way() for _ in range(streams)))
            seen.append(sum(map(len, results)) / (time.perf_counter() - start))
            answers.update(map(tuple, results))
    assert len(answers) == 1, "the answers differ"
    return [statistics.median(seen[1:]) for seen in speeds]


async def run(server: Generator, rounds: int) -> None:
    llm, rows = start_directly(), []
    try:
        async with AsyncGenerationClient(server.wait_ready().address) as client:
            for streams in (1, 8):
                progress(f"Running {streams} at a time")
                ways = [partial(direct, llm), partial(served, client)]
                alone, through = await compare(ways, streams, rounds)
                rows.append([streams, alone, through, f"{through / alone - 1:+.1%}"])
    finally:
        llm.shutdown()
    table(["Streams", "`AsyncLLM`, tokens a second", "`tokenside generate`", "Difference"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    progress("Starting two engines")
    server = Generator(SMOLLM, "--dtype", "float32", "--enforce-eager")
    try:
        asyncio.run(run(server, rounds))
    finally:
        server.stop()


if __name__ == "__main__":
    main()
