"""vLLM's routes that go from tokens back to text, or describe the tokenizer."""

from starlette.responses import JSONResponse
from vllm.entrypoints.scale_out.derender import api_router as derender
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.entrypoints.serve.tokenize import api_router as tokenize

from ....core.requests import Json
from .endpoints import Endpoint
from .refusals import blaming_the_request


class DecodingRoutes:
    def __init__(self, stock: ServingRender) -> None:
        self._state = stock.app_state
        self._endpoints = {
            "/detokenize": Endpoint(tokenize.detokenize),
            "/v1/chat/completions/derender": Endpoint(derender.derender_chat_completion),
            "/v1/completions/derender": Endpoint(derender.derender_completion),
        }

    async def answer(self, path: str, body: Json) -> bytes:
        if path == "/tokenizer_info":
            info = await self._state.serving_tokenization.get_tokenizer_info()
            return bytes(JSONResponse(info.model_dump()).body)
        endpoint = self._endpoints[path]
        request = endpoint.validate(body)
        with blaming_the_request():
            return bytes((await endpoint.call(request, self._state, {})).body)
