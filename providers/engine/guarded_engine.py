"""The engine as vLLM's serving classes get it for one request: checked, counted and freed."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from time import monotonic
from typing import Any

from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from tokenside.v1.generation_pb2 import Usage

from ...core.errors import RequestError
from ...core.generation import Chunking
from ...core.requests import Json
from .bounds import check_bounds
from .outputs import as_refusal, outputs_of

_OPEN_IDS: set[str] = set()
"""A client's retry may have the ID of a request that is still open."""


class GuardedEngine:
    def __init__(
        self,
        engine: AsyncLLM,
        chunking: Chunking,
        reserve_choices: Callable[[int], None],
        taken: Callable[[], None],
    ) -> None:
        """`taken` is as for `outputs_of`."""
        self._taken = taken
        self._engine, self._chunking, self._reserve_choices = engine, chunking, reserve_choices
        self._unfinished: set[str] = set()
        self._choices = 0
        self.usage = Usage()
        self.first_token_at = 0.0
        self.failure: RequestError | None = None
        """vLLM's classes catch it, and would answer with a 500 of their own."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def check_admission(self, choices: int = 1) -> None:
        try:
            self._engine.check_admission(choices)
        except Exception as error:
            self.failure = as_refusal(error)
            raise

    async def notify_kv_transfer_request_rejected(self, *_: object, **__: object) -> None:
        """The service does that, since it also knows of refusals before and after vLLM's."""

    def generate(
        self, prompt: Json, params: SamplingParams, request_id: str, **options: Any
    ) -> AsyncGenerator[RequestOutput]:
        try:
            check_bounds(params, self._engine.vllm_config.scheduler_config.max_num_seqs)
            self._reserve_choices(self._choices + params.n)
        except RequestError as error:
            self._fail(error)
            raise
        self._choices += params.n
        self.usage.prompt_tokens += len(prompt["prompt_token_ids"])
        return self._in_chunks(prompt, params, request_id, options)

    async def release(self) -> None:
        """vLLM's generators, nested as they are, would free the engine only when collected."""
        if self._unfinished and not self._engine.errored:
            await asyncio.shield(self._engine.abort(list(self._unfinished)))

    async def _in_chunks(
        self, prompt: Json, params: SamplingParams, request_id: str, options: Json
    ) -> AsyncGenerator[RequestOutput]:
        sizes, start, is_first = self._chunking.sizes(), monotonic(), True
        size, chunk = next(sizes), None
        if request_id in _OPEN_IDS:
            request_id += f"-{secrets.token_hex(4)}"
        _OPEN_IDS.add(request_id)
        self._unfinished.add(request_id)
        outputs = outputs_of(self._engine, prompt, params, request_id, self._taken, **options)
        try:
            async with aclosing(outputs):
                async for result in outputs:
                    self._count(result, start if is_first else None)
                    is_first = False
                    if chunk is None:
                        chunk = result
                    else:
                        chunk.add(result, aggregate=True)
                    longest = max([len(one.token_ids) for one in chunk.outputs], default=0)
                    if chunk.finished or size == 1 or longest >= size:
                        yield chunk
                        size, chunk = next(sizes), None
        except RequestError as error:
            self._fail(error)
            raise
        finally:  # `outputs` is closed, so the engine is done with it.
            _OPEN_IDS.discard(request_id)
            self._unfinished.discard(request_id)

    def _fail(self, error: RequestError) -> None:
        error.field = error.field and error.field.removeprefix("sampling.")  # `Generate`'s name.
        self.failure = self.failure or error

    def _count(self, result: RequestOutput, started_at: float | None) -> None:
        """`started_at` comes with a prompt's first result, which for a whole reply is its last."""
        self.usage.completion_tokens += sum([len(one.token_ids) for one in result.outputs])
        if started_at is not None:
            self.usage.cached_tokens += result.num_cached_tokens or 0
            latency = result.metrics and result.metrics.first_token_latency
            own_first = started_at + latency if latency else monotonic()
            self.first_token_at = self.first_token_at or own_first
