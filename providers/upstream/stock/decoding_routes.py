"""vLLM's routes that go from tokens back to text, or describe the tokenizer."""

from argparse import Namespace

from starlette.responses import JSONResponse
from vllm.entrypoints.scale_out.derender import api_router as derender
from vllm.entrypoints.scale_out.derender.serving import ServingDerender
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.entrypoints.serve.tokenize import api_router as tokenize
from vllm.renderers.online_derenderer import OnlineDerenderer

from ....core.requests import Json
from ..start_up.process_state import give_own_parser
from ..version import at_least
from .endpoints import Endpoint
from .refusals import blaming_the_request
from .serving import chat_options
from .token_routes import tokenization


class DecodingRoutes:
    def __init__(self, stock: ServingRender, flags: Namespace) -> None:
        self._tokenization = tokenization(stock)
        give_own_parser(parsers := derenderer(stock, flags))
        self._state = {
            "serving_tokenization": self._tokenization,
            "serving_derender": ServingDerender(stock.models, parsers),
        }
        self._endpoints = {
            "/detokenize": Endpoint(tokenize.detokenize),
            "/v1/chat/completions/derender": Endpoint(derender.derender_chat_completion),
            "/v1/completions/derender": Endpoint(derender.derender_completion),
        }

    async def answer(self, path: str, body: Json) -> bytes:
        if path == "/tokenizer_info":
            info = await self._tokenization.get_tokenizer_info()
            return bytes(JSONResponse(info.model_dump()).body)
        endpoint = self._endpoints[path]
        request = endpoint.validate(body)
        with blaming_the_request():
            return bytes((await endpoint.call(request, self._state, {})).body)


def derenderer(stock: ServingRender, flags: Namespace) -> OnlineDerenderer:
    """As `vllm launch render` builds it."""
    online, newer = stock.online_renderer, {}
    if at_least(0, 34):
        newer["return_tokens_as_token_ids"] = flags.return_tokens_as_token_ids
    if at_least(0, 35):
        newer["response_role"] = flags.response_role
    return OnlineDerenderer(
        online.model_config,
        online.renderer,
        chat_template=online.chat_template,
        default_chat_template_kwargs=online.default_chat_template_kwargs,
        **chat_options(flags, online.renderer),
        **newer,
    )
