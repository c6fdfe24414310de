"""vLLM's routes that want only a prompt's tokens: `/tokenize` and `/v1/messages/count_tokens`."""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from vllm.entrypoints.anthropic.protocol import AnthropicCountTokensRequest
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest, TokenizeRequest
from vllm.exceptions import VLLMClientError
from vllm.renderers import TokenizeParams, params

from ....core.packed_ids import pack
from ....core.requests import Json
from ....core.results import Rendered
from .refusals import unless_refused
from .serving import check_model_name, tokenize_limit
from .validators import failing_fast

FOLLOWS = {
    "stock": [
        "vllm.entrypoints.anthropic.serving:AnthropicServingMessages.count_tokens",
    ],
}


def is_a_chat_to_tokenize(body: Json) -> bool:
    """As vLLM decides it, for a body that has both a `prompt` and `messages`."""
    try:
        return isinstance(_text_or_chat()(body), TokenizeChatRequest)
    except (ValidationError, VLLMClientError):  # The chat's validation will say why.
        return True


@cache
def _text_or_chat() -> Callable[[Json], Any]:
    return failing_fast(TypeAdapter(TokenizeRequest).validator)


async def tokenize_whole(serving: ServingRender, body: Any) -> list[Rendered]:
    """All that either route does with a body that it has validated, as far as the IDs."""
    if isinstance(body, AnthropicCountTokensRequest):
        chat = await as_chat_request(serving, body)
        _, (engine_input,) = await render_for_tokens(serving, chat, body)
        ids = engine_input["prompt_token_ids"]
    else:
        without_strings = body.model_copy(update={"return_token_strs": False})
        reply = await _tokenization(serving).create_tokenize(without_strings, None)
        ids = unless_refused(reply).tokens
    return [Rendered(pack(ids), None, None)]


def _tokenization(serving: ServingRender) -> Any:
    """vLLM's object for `/tokenize`, on the renderer of `serving`, which may be a changed copy."""
    own, online = copy.copy(serving.app_state.serving_tokenization), serving.online_renderer
    own.online_renderer, own.renderer = online, online.renderer
    own.model_config = serving.model_config
    return own


async def as_chat_request(serving: ServingRender, anthropic_body: Any) -> Any:
    """The chat request into which vLLM's render route turns a body of Anthropic's API."""

    async def give_back(chat_request: Any, *_: object, **__: object) -> Any:
        return chat_request

    converter = copy.copy(serving)
    converter.render_chat_request = give_back
    vars(anthropic_body).setdefault("mm_payload", "none")  # A body to be counted has no such field.
    return await converter.render_messages_request(anthropic_body)


async def render_for_tokens(serving: ServingRender, chat: Any, body: Any) -> tuple[Any, list[Json]]:
    await check_model_name(serving, chat)
    options = {"tok_params": token_limits(serving, chat, body)} if tokenize_limit(serving) else {}
    online = serving.online_renderer
    return unless_refused(await online.render_chat(chat, skip_mm_cache=True, **options))


def token_limits(serving: ServingRender, chat: Any, body: Any) -> TokenizeParams:
    asker = body if isinstance(body, TokenizeChatRequest) else chat
    limits, most = asker.build_tok_params(serving.model_config), tokenize_limit(serving)
    return params.apply_max_tokenize_tokens(limits, most) if most else limits
