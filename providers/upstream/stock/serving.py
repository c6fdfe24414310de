"""vLLM's `ServingRender`, which is the stock path, with its versions' differences evened out."""

from collections.abc import Callable
from typing import Any

from vllm.entrypoints.anthropic.protocol import AnthropicCountTokensRequest
from vllm.entrypoints.scale_out.render.serving import (
    AnthropicMessagesRequest,
    ChatCompletionRequest,
    CompletionRequest,
    ResponsesRequest,
    ServingRender,
)
from vllm.entrypoints.scale_out.token_in_token_out.protocol import PlaceholderRangeInfo
from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest, TokenizeCompletionRequest

from ....core.json_text import check_is_text
from ....core.packed_ids import pack
from ....core.requests import Api, Json, Payload, RenderRequest
from ....core.results import Features, Rendered
from ..version import at_least
from .refusals import unless_refused
from .validators import failing_fast

_REQUEST_MODELS: dict[Api, Any] = {
    "chat": ChatCompletionRequest,
    "completion": CompletionRequest,
    "messages": AnthropicMessagesRequest,
    "responses": ResponsesRequest,
}
_TOKENIZE_MODELS: dict[Api, Any] = {
    "chat": TokenizeChatRequest,
    "completion": TokenizeCompletionRequest,
    "messages": AnthropicCountTokensRequest,
}
_VALIDATORS = {
    model: failing_fast(model.__pydantic_validator__)
    for model in (*_REQUEST_MODELS.values(), *_TOKENIZE_MODELS.values())
}
REPLIES_HAVE_MASKS = "is_embed" in PlaceholderRangeInfo.model_fields
"""Whether vLLM's own HTTP reply says which positions of a span get embeddings."""


class _SpanWithMask(PlaceholderRangeInfo):
    is_embed: list[bool] | None = None


class _ServingWithMasks(ServingRender):
    """Before 0.35 vLLM drops the masks from its reply. Tokenside's gRPC reply always has them."""

    def _extract_mm_features(self, engine_input: Json, **options: Any) -> Any:
        features = super()._extract_mm_features(engine_input, **options)
        if features:
            features.mm_placeholders = {
                modality: [_SpanWithMask(**span_as_json(span)) for span in spans]
                for modality, spans in engine_input["mm_placeholders"].items()
            }
        return features


def keep_masks(serving: ServingRender) -> None:
    if not REPLIES_HAVE_MASKS:
        serving.__class__ = _ServingWithMasks


def tokenize_limit(serving: ServingRender) -> int | None:
    """`--max-tokenize-tokens`, where vLLM has it."""
    return getattr(serving.app_state.serving_tokenization, "max_tokenize_tokens", None)


def validator_for(api: Api, only_tokens: bool = False) -> Callable[[Json], Any]:
    return _VALIDATORS[(_TOKENIZE_MODELS if only_tokens else _REQUEST_MODELS)[api]]


async def render_whole(serving: ServingRender, request: RenderRequest, body: Any) -> list[Rendered]:
    """All that vLLM's route does with a body that it has validated."""
    method = getattr(serving, f"render_{request.api}_request")
    reply = unless_refused(await method(body))
    if request.api == "messages" and request.request_id:  # That body has no field for it.
        reply.request_id = f"chatcmpl-{request.request_id}"
    results = []
    for one in reply if isinstance(reply, list) else [reply]:
        settings, features = settings_as_json(one), one.features and features_as_json(one.features)
        check_is_text([settings, features and features["mm_hashes"]])  # As vLLM's route does.
        results.append(
            Rendered(pack(one.token_ids), features, settings if request.want_generation else None)
        )
    return results


async def check_model_name(serving: ServingRender, body: object) -> None:
    unless_refused(await serving._check_model(body))


def features_as_json(features: Any) -> Features:
    return features.model_dump(serialize_as_any=not REPLIES_HAVE_MASKS)


def settings_as_json(reply: Any) -> Json:
    return reply.model_dump(exclude={"token_ids", "features"})


def span_as_json(span: Any) -> Json:
    mask = None if span.is_embed is None else span.is_embed.tolist()
    return {"offset": span.offset, "length": span.length, "is_embed": mask}


def payload_fields(payload: Payload) -> Json:
    """The fields of a body that make vLLM's reply hold at least what `payload` needs."""
    if "mm_payload" not in ChatCompletionRequest.model_fields:
        return {}
    if payload == "metadata" and not at_least(0, 35):
        return {"mm_payload": "tensors"}  # There the metadata comes only beside the tensors.
    return {"mm_payload": "none" if payload == "source" else payload}
