"""Turns a rendered prompt into the engine's input, once it has passed the checks."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from vllm.entrypoints.generate.base.protocol import validate_cache_salt
from vllm.inputs import tokens_input

from ...core.errors import RequestError
from ...core.generation import GenerationRequest
from ...core.requests import Json
from ..upstream.stock.refusals import blaming_the_request
from .model import EngineModel

_MEDIA_THREAD = ThreadPoolExecutor(1)


async def engine_input(model: EngineModel, request: GenerationRequest) -> Json:
    with blaming_the_request():
        renderer = model.serving.online_renderer.renderer
        renderer.validate_token_ids(request.token_ids, parameter="prompt.token_ids")
        validate_cache_salt(request.cache_salt)
        if not request.media:
            return tokens_input(request.token_ids, cache_salt=request.cache_salt)
        if model.media is None:
            raise RequestError("This model takes only text.", "prompt.features")
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(_MEDIA_THREAD, model.media.engine_input, request)
