"""One request's way through the engine."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from time import monotonic
from uuid import uuid4

from vllm.entrypoints.generate.base.protocol import validate_cache_salt
from vllm.exceptions import GenerationError, GracefulHTTPError, RetryableRequestError
from vllm.inputs import tokens_input
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

from ...core.errors import Reason, RequestError
from ...core.generation import Delta, GenerationRequest, Usage
from ..loading.adapters import adapter_for
from ..upstream.refusals import blaming_the_request
from .choices import ChoiceParser
from .model import EngineModel
from .settings import sampling_params

_IMAGE_THREAD = ThreadPoolExecutor(1)


class Answer:
    def __init__(self, model: EngineModel, request: GenerationRequest) -> None:
        self._model, self._request = model, request
        self._id = uuid4().hex
        self._engine: AsyncLLM | None = None
        self._aborted = False
        self.usage = Usage(len(request.token_ids))
        self.first_token_at = 0.0

    async def prepare(self, reserve_choices: Callable[[int], None] = lambda _: None) -> None:
        """Makes every check that needs no engine."""
        model, request = self._model, self._request
        adapters = model.serving.models.lora_requests
        if request.model and request.model not in (*adapters, *model.info.served_names):
            names = ", ".join([*model.info.served_names, *adapters])
            message = f"There is no model or adapter {request.model!r} here. There are: {names}."
            raise RequestError(message, "model", Reason.MODEL_NOT_FOUND)
        self._adapter = adapter_for(adapters, request.model, ["image"] if request.images else [])
        with blaming_the_request():
            renderer = model.serving.online_renderer.renderer
            renderer.validate_token_ids(request.token_ids, parameter="prompt.token_ids")
            validate_cache_salt(request.cache_salt)
            self._params = sampling_params(model, request)
            reserve_choices(self._params.n)
            self._choices = [ChoiceParser(i, model.parsers, request) for i in range(self._params.n)]
            if not request.images:
                self._input = tokens_input(request.token_ids, cache_salt=request.cache_salt)
            elif model.images is None:
                raise RequestError("This model takes no images.", "prompt.features")
            else:
                loop, convert = asyncio.get_running_loop(), model.images.engine_input
                self._input = await loop.run_in_executor(_IMAGE_THREAD, convert, request)

    async def stream(self, engine: AsyncLLM) -> AsyncGenerator[tuple[list[Delta], bool]]:
        """Gives each chunk, and whether it is the last."""
        self._engine, request, finished = engine, self._request, False
        sizes = request.chunking.sizes()
        size = next(sizes)
        outputs = engine.generate(
            self._input,
            self._params,
            self._id,
            lora_request=self._adapter,
            priority=request.priority,
            reasoning_ended=request.reasoning_ended,
            reasoning_parser_kwargs=request.reasoning_parser_kwargs,
        )
        try:
            async with aclosing(outputs):
                # What a parser raises from here on is no fault of the request, which was accepted.
                while result := await _next_output(outputs):
                    self._add(result)
                    if finished := result.finished:
                        yield self._take(), True
                    elif self._aborted:  # It came before the engine knew of the request.
                        await self.abort()
                    elif not request.whole and self._longest() >= size:
                        size = next(sizes)
                        yield self._take(), False
        finally:
            if not finished and not engine.errored:
                # vLLM does this itself, except when it is cancelled while adding the request.
                await asyncio.shield(engine.abort(self._id))

    async def abort(self) -> None:
        self._aborted = True
        if self._engine:
            await self._engine.abort(self._id)

    def _add(self, result: RequestOutput) -> None:
        if not self.first_token_at:
            self.first_token_at = monotonic()
            self.usage.cached_tokens = result.num_cached_tokens or 0
        for output in result.outputs:
            if output.finish_reason == "error":
                raise self._failure(output)
            self.usage.completion_tokens += len(output.token_ids)
            self._choices[output.index].add(output)

    def _failure(self, output: CompletionOutput) -> RequestError:
        # Only a grammar fails a request together with a token.
        if self._params.structured_outputs and output.token_ids:
            message = "The structured output allows no token that the other settings allow."
            return RequestError(message, "sampling.structured_output")
        return RequestError("The engine failed on this request.", None, Reason.ENGINE_FAILED)

    def _longest(self) -> int:
        return max(len(choice.pending.token_ids) for choice in self._choices)

    def _take(self) -> list[Delta]:
        deltas = (choice.take() for choice in self._choices)
        return [delta for delta in deltas if delta.token_ids or delta.text or delta.finish_reason]


async def _next_output(outputs: AsyncGenerator[RequestOutput]) -> RequestOutput | None:
    with blaming_the_request():
        try:
            return await anext(outputs, None)
        except EngineDeadError:
            raise RequestError("The engine has died.", None, Reason.ENGINE_FAILED) from None
        except (GracefulHTTPError, RetryableRequestError) as error:
            raise RequestError(str(error), None, Reason.ENGINE_BUSY) from None
        except GenerationError:
            raise RequestError(
                "The engine failed on this request.", None, Reason.ENGINE_FAILED
            ) from None
        except EngineGenerateError as error:  # It wraps whatever went wrong in adding the request.
            raise (error.__cause__ or error) from None
