"""One `Generate` call's way through the engine."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from secrets import token_hex
from time import monotonic

from vllm.outputs import RequestOutput
from vllm.tracing import extract_trace_headers
from vllm.v1.engine.async_llm import AsyncLLM

from tokenside.v1.generation_pb2 import Choice, Usage

from ...core.errors import Reason, RequestError
from ...core.generation import GenerationRequest
from ...core.requests import Json
from ..loading.adapters import adapter_for
from ..upstream.stock.refusals import blaming_the_request
from .choices import ChoiceParser
from .inputs import engine_input
from .model import EngineModel
from .outputs import outputs_of
from .settings import sampling_params

FOLLOWS = {
    "generation": [
        "vllm.entrypoints.scale_out.token_in_token_out.serving:ServingTokens.serve_tokens",
    ],
}


class Answer:
    def __init__(
        self, model: EngineModel, request: GenerationRequest, headers: Mapping[str, str]
    ) -> None:
        """`headers` have the call's `x-request-id`, and perhaps its trace."""
        self._model, self._request = model, request
        self._id = f"{headers['x-request-id']}-{token_hex(8)}"  # A caller may repeat its own.
        self._trace = extract_trace_headers(headers) or None
        self._engine: AsyncLLM | None = None
        self._aborted = False
        self.usage = Usage(prompt_tokens=len(request.token_ids))
        self.first_token_at = 0.0
        self.kv_transfer_params: Json | None = None
        self.ec_transfer_params: Json | None = None
        """Both are what the engine's connectors say at the end."""

    async def prepare(self, reserve_choices: Callable[[int], None] = lambda _: None) -> None:
        """Makes every check that needs no engine."""
        model, request = self._model, self._request
        adapters = model.serving.models.lora_requests
        if request.model and request.model not in (*adapters, *model.info.served_names):
            names = ", ".join([*model.info.served_names, *adapters])
            message = f"There is no model or adapter {request.model!r} here. There are: {names}."
            raise RequestError(message, "model", Reason.MODEL_NOT_FOUND)
        self._adapter = adapter_for(
            adapters, request.model, {one.modality for one in request.media}
        )
        with blaming_the_request():
            self._params = sampling_params(model, request)
            reserve_choices(self._params.n)
            self._choices = [ChoiceParser(i, model.parsers, request) for i in range(self._params.n)]
        self._input = await engine_input(model, request)

    async def stream(
        self, engine: AsyncLLM, taken: Callable[[], None] = lambda: None
    ) -> AsyncGenerator[tuple[list[Choice], bool]]:
        """Gives each chunk, and whether it is the last. `taken` is as for `outputs_of`."""
        self._engine, request = engine, self._request
        sizes = request.chunking.sizes()
        size = next(sizes)
        outputs = outputs_of(
            engine,
            self._input,
            self._params,
            self._id,
            taken,
            lora_request=self._adapter,
            priority=request.priority,
            trace_headers=self._trace,
            reasoning_ended=request.reasoning_ended,
            reasoning_parser_kwargs=request.reasoning_parser_kwargs,
        )
        async with aclosing(outputs):
            # What a parser raises from here on is no fault of the request, which was accepted.
            async for result in outputs:
                self._add(result)
                if result.finished:
                    yield self._take(), True
                elif self._aborted:  # It came before the engine knew of the request.
                    await self.abort()
                elif not request.whole and self._longest() >= size:
                    size = next(sizes)
                    yield self._take(), False

    async def abort(self) -> None:
        self._aborted = True
        if self._engine:
            await self._engine.abort(self._id)

    def _add(self, result: RequestOutput) -> None:
        if not self.first_token_at:
            self.first_token_at = monotonic()
            self.usage.cached_tokens = result.num_cached_tokens or 0
        self.kv_transfer_params = result.kv_transfer_params or self.kv_transfer_params
        self.ec_transfer_params = result.ec_transfer_params or self.ec_transfer_params
        for output in result.outputs:
            self.usage.completion_tokens += len(output.token_ids)
            self._choices[output.index].add(output)

    def _longest(self) -> int:
        return max(len(choice.pending.token_ids) for choice in self._choices)

    def _take(self) -> list[Choice]:
        deltas = (choice.take() for choice in self._choices)
        return [delta for delta in deltas if delta.token_ids or delta.text or delta.finish_reason]
