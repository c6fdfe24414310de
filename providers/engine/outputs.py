"""Runs one prompt on the engine, with its failures as `RequestError`s."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from vllm.exceptions import GenerationError, GracefulHTTPError, RetryableRequestError
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

from ...core.errors import Reason, RequestError
from ...core.requests import Json
from ..upstream.stock.refusals import blaming_the_request


async def outputs_of(
    engine: AsyncLLM,
    prompt: Json,
    params: SamplingParams,
    request_id: str,
    taken: Callable[[], None],
    **options: Any,
) -> AsyncGenerator[RequestOutput]:
    """Closing this frees the engine. No other open request may have the ID.

    Calls `taken`, perhaps more than once, unless the engine refuses the request.
    """
    finished = False
    try:
        async with aclosing(engine.generate(prompt, params, request_id, **options)) as outputs:
            while result := await _next_output(outputs):
                taken()
                _check(result, params)
                finished = result.finished
                yield result
    except asyncio.CancelledError:
        taken()
        raise
    finally:
        if not finished and not engine.errored:
            # vLLM does this itself, except when it is cancelled while adding the request.
            await asyncio.shield(engine.abort(request_id))


def as_refusal(error: Exception) -> RequestError | None:
    """For those of the engine's exceptions that are no fault of the request."""
    if isinstance(error, EngineDeadError):
        return RequestError("The engine has died.", None, Reason.ENGINE_FAILED)
    if isinstance(error, GracefulHTTPError | RetryableRequestError):
        return RequestError(str(error), None, Reason.ENGINE_BUSY)
    return _failed() if isinstance(error, GenerationError) else None


async def _next_output(outputs: AsyncGenerator[RequestOutput]) -> RequestOutput | None:
    with blaming_the_request():
        try:
            return await anext(outputs, None)
        except EngineGenerateError as error:  # It wraps whatever went wrong in adding the request.
            raise (error.__cause__ or error) from None
        except Exception as error:
            if refusal := as_refusal(error):
                raise refusal from None
            raise


def _check(result: RequestOutput, params: SamplingParams) -> None:
    for output in result.outputs:
        if output.finish_reason != "error":
            continue
        if params.structured_outputs and output.token_ids:  # Only a grammar fails with a token.
            message = "The structured output allows no token that the other settings allow."
            raise RequestError(message, "sampling.structured_output")
        raise _failed()


def _failed() -> RequestError:
    return RequestError("The engine failed on this request.", None, Reason.ENGINE_FAILED)
