"""vLLM's `ServingRender`, which is the stock path, with its versions' differences evened out."""

from argparse import Namespace
from collections.abc import Callable
from functools import cache
from typing import Any

from vllm.config import ModelConfig
from vllm.entrypoints.anthropic.protocol import (
    AnthropicCountTokensRequest,
    AnthropicMessagesRequest,
)
from vllm.entrypoints.common.cli_args import resolve_default_chat_template_kwargs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.entrypoints.scale_out.token_in_token_out.protocol import PlaceholderRangeInfo
from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest, TokenizeCompletionRequest
from vllm.multimodal.processing import BaseMultiModalProcessor
from vllm.renderers import BaseRenderer

from ....core.errors import FatalError
from ....core.json_text import check_is_text
from ....core.packed_ids import pack
from ....core.requests import Api, Json, Payload, RenderRequest
from ....core.results import Features, Rendered
from ..version import INSTALLED, at_least
from .refusals import unless_refused
from .validators import failing_fast

_REQUEST_MODELS: dict[Api, Any] = {
    "chat": ChatCompletionRequest,
    "completion": CompletionRequest,
    "messages": AnthropicMessagesRequest,
    "responses": ResponsesRequest,
}
VALIDATORS = {
    api: failing_fast(model.__pydantic_validator__) for api, model in _REQUEST_MODELS.items()
}
_TOKEN_REQUEST_MODELS: dict[Api, Any] = {
    "chat": TokenizeChatRequest,
    "completion": TokenizeCompletionRequest,
    "messages": AnthropicCountTokensRequest,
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


Serving = ServingRender if REPLIES_HAVE_MASKS else _ServingWithMasks


@cache
def validator_for(api: Api, only_tokens: bool) -> Callable[[Json], Any]:
    if only_tokens:
        return failing_fast(_TOKEN_REQUEST_MODELS[api].__pydantic_validator__)
    return VALIDATORS[api]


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


def mm_payload_for(payload: Payload) -> str:
    """The `mm_payload` whose reply holds all that `payload` needs from vLLM."""
    if payload == "metadata" and not at_least(0, 35):
        return "tensors"  # There the metadata comes only beside the tensors.
    return "none" if payload == "source" else payload


def chat_options(flags: Namespace, renderer: BaseRenderer) -> Json:
    """The arguments that `OnlineRenderer` and `OnlineDerenderer` both take from the flags."""
    own_parser = renderer.config.structured_outputs_config.reasoning_parser  # Some models have one.
    return {
        "request_logger": None,
        "chat_template_content_format": flags.chat_template_content_format,
        "trust_request_chat_template": flags.trust_request_chat_template,
        "enable_auto_tools": flags.enable_auto_tool_choice,
        "exclude_tools_when_tool_choice_none": flags.exclude_tools_when_tool_choice_none,
        "tool_parser": flags.tool_call_parser,
        "tool_strict_level": flags.tool_strict_level,
        "reasoning_parser": flags.reasoning_parser or own_parser,
        "reasoning_effort_map": flags.reasoning_effort_map,
    }


def default_template_options(flags: Namespace, config: ModelConfig) -> Json:
    if at_least(0, 35):
        return resolve_default_chat_template_kwargs(flags, config.tokenizer_mode)
    return resolve_default_chat_template_kwargs(flags)


def hash_media_as(processor: BaseMultiModalProcessor, model: str) -> None:
    """Makes this processor's hashes cover `model` in place of the string that it was loaded by."""
    method = "_get_base_mm_hashes" if at_least(0, 35) else "_get_mm_hashes"
    if not hasattr(BaseMultiModalProcessor, method):
        raise FatalError(f"--hash-model cannot be honoured on vLLM {INSTALLED}")
    algorithm = processor.info.ctx.get_mm_config().mm_hasher_algorithm

    def hashes(_processor: object, inputs: Any) -> Any:
        return inputs.get_mm_hashes(model, algorithm)

    # Last before the base class, so that a model's own additions to a hash still apply.
    renamed = type("RenamedHashes", (BaseMultiModalProcessor,), {method: hashes})
    processor.__class__ = type(type(processor).__name__, (type(processor), renamed), {})
