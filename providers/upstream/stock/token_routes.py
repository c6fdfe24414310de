"""vLLM's routes that want only a prompt's tokens: `/tokenize` and `/v1/messages/count_tokens`."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from vllm.entrypoints.anthropic.protocol import AnthropicCountTokensRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest, TokenizeRequest
from vllm.entrypoints.serve.tokenize.serving import ServingTokenization
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.renderers import TokenizeParams, params

from ....core.packed_ids import pack
from ....core.requests import Json
from ....core.results import Rendered
from ..calls.paused_call import PausedCall, PromptSpec
from ..version import at_least
from .refusals import unless_refused
from .serving import check_model_name
from .validators import failing_fast

_HAS_LIMIT = at_least(0, 35)


def tokenize_limit(flags: Namespace, max_model_len: int) -> int | None:
    """`--max-tokenize-tokens`, which vLLM has since 0.35."""
    if not _HAS_LIMIT:
        return None
    return params.resolve_max_tokenize_tokens(flags.max_tokenize_tokens, max_model_len)


def tokenization(serving: ServingRender) -> ServingTokenization:
    """As `vllm launch render` builds it, on `serving`'s renderer."""
    online = serving.online_renderer
    return ServingTokenization(
        serving.models,
        online,
        chat_template=online.chat_template,
        chat_template_content_format=online.chat_template_content_format,
        default_chat_template_kwargs=online.default_chat_template_kwargs,
        trust_request_chat_template=online.trust_request_chat_template,
        **({"max_tokenize_tokens": serving.tokenize_limit or 0} if _HAS_LIMIT else {}),
    )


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
    if chat := await as_chat_request(serving, body):
        _, (engine_input,) = await render_for_tokens(serving, chat, body)
        ids = engine_input["prompt_token_ids"]
    else:
        without_strings = body.model_copy(update={"return_token_strs": False})
        ids = unless_refused(
            await tokenization(serving).create_tokenize(without_strings, None)
        ).tokens
    return [Rendered(pack(ids), None, None)]


async def as_chat_request(serving: ServingRender, body: Any) -> Any:
    """None if vLLM tokenizes the body without making a chat request of it."""
    if isinstance(body, AnthropicCountTokensRequest):
        effort = await serving._disabled_thinking_effort_resolver.resolve_for(body)
        return AnthropicServingMessages.to_chat_completion_request(
            body, merge_inline_system=serving._merge_inline_system, disabled_thinking_effort=effort
        )
    if isinstance(body, TokenizeChatRequest) and serving.online_renderer.use_harmony:
        return body.to_chat_completion_request()
    return None


async def render_for_tokens(serving: ServingRender, chat: Any, body: Any) -> tuple[Any, list[Json]]:
    await check_model_name(serving, chat)
    options = {"tok_params": token_limits(serving, chat, body)} if _HAS_LIMIT else {}
    online = serving.online_renderer
    return unless_refused(await online.render_chat(chat, skip_mm_cache=True, **options))


def token_limits(serving: ServingRender, chat: Any, body: Any) -> TokenizeParams:
    asker = body if isinstance(body, TokenizeChatRequest) else chat
    limits, most = asker.build_tok_params(serving.model_config), serving.tokenize_limit
    return params.apply_max_tokenize_tokens(limits, most) if most else limits


def without_limit(spec: PromptSpec) -> PromptSpec:
    """`--max-tokenize-tokens` binds a prompt only before its placeholders are expanded."""
    return replace(spec, tokenize_params=replace(spec.tokenize_params, max_total_tokens=None))


class TokensCall(PausedCall[list[Rendered]]):
    """For `tokenize_whole`. vLLM gets one token in the prompt's place, or it would check each."""

    async def finish(self, engine_inputs: list[Json]) -> list[Rendered]:
        own_result = await super().finish([tokens_input([0])])
        ours = [Rendered(pack(one["prompt_token_ids"]), None, None) for one in engine_inputs]
        return ours or own_result
