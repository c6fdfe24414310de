"""`ServingRender`'s chat and completion methods without their loop over the tokens.

vLLM's reply model validates each token ID in Python. Here that model is built only if the caller
wants the settings in it, and then with one token.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.scale_out.render.serving import ServingRender, _hoist_transfer_params
from vllm.entrypoints.scale_out.token_in_token_out import protocol
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.sampling_params import SamplingParams

from ....core.fast_paths import StepAside
from ....core.packed_ids import pack
from ....core.requests import Json
from ....core.results import Features, Rendered
from ..stock.refusals import unless_refused
from ..stock.serving import check_model_name, features_as_json, settings_as_json, span_as_json
from ..version import at_least

FOLLOWS = {
    "reply": [
        "vllm.entrypoints.scale_out.render.serving:ServingRender.render_chat_request",
        "vllm.entrypoints.scale_out.render.serving:ServingRender.render_completion_request",
        "vllm.entrypoints.scale_out.render.serving:ServingRender._extract_mm_features",
        "vllm.entrypoints.scale_out.token_in_token_out.mm_features:extract_mm_features",
        "vllm.entrypoints.scale_out.token_in_token_out.protocol:GenerateRequest",
        "vllm.entrypoints.scale_out.token_in_token_out.protocol:RenderedGenerateRequest",
        "vllm.entrypoints.scale_out.token_in_token_out.protocol:MultiModalFeatures",
        "vllm.entrypoints.scale_out.token_in_token_out.protocol:PlaceholderRangeInfo",
    ],
}

Body: TypeAlias = ChatCompletionRequest | CompletionRequest
_Reply = protocol.RenderedGenerateRequest if at_least(0, 35) else protocol.GenerateRequest
_EMPTY_FEATURES: Any = dict.fromkeys(protocol.MultiModalFeatures.model_fields)
_COPIED_FIELDS = ("model", "return_token_ids", "cache_salt", "priority")
hoist_transfer_params = _hoist_transfer_params


async def render_directly(
    serving: ServingRender, body: Body, want_settings: bool
) -> list[Rendered]:
    """For a body with no beam search, on a model with no encoder."""
    await check_model_name(serving, body)
    online = serving.online_renderer
    if isinstance(body, ChatCompletionRequest):
        _, inputs = unless_refused(await online.render_chat(body, skip_mm_cache=True))
        request_id = f"chatcmpl-{body.request_id}"
    else:
        inputs = unless_refused(await online.render_completion(body, skip_mm_cache=True))
        request_id = f"cmpl-{body.request_id}"

    results = []
    for index, engine_input in enumerate(inputs):
        ids = token_ids_of(engine_input)
        most = max_tokens(serving, body, len(ids))
        sampling = body.to_sampling_params(most, serving.default_sampling_params)
        result = Rendered(pack(ids), features(serving, engine_input, body.mm_payload), None)
        if want_settings or sampling.extra_args:  # vLLM checks those as it builds the reply.
            own_id = f"{request_id}-{index}" if len(inputs) > 1 else request_id
            reply = reply_without_tokens(serving, body, own_id, engine_input, sampling)
            result.generation = settings_as_json(reply) if want_settings else None
        results.append(result)
    return results


def token_ids_of(engine_input: Json) -> Sequence[int]:
    ids = engine_input.get("prompt_token_ids")
    if not ids or engine_input["type"] == "embeds":
        raise StepAside("no_tokens")
    return ids


def max_tokens(serving: ServingRender, body: Body | ResponsesRequest, prompt_length: int) -> int:
    fields = vars(body)  # An attribute would build a deprecation warning at each read.
    if "max_output_tokens" in fields:
        asked = fields["max_output_tokens"]
        truncation = None if fields["truncation"] == "disabled" else -1
    else:
        asked, truncation = fields.get("max_completion_tokens"), fields["truncate_prompt_tokens"]
        asked = fields["max_tokens"] if asked is None else asked
    return get_max_tokens(
        serving.model_config.max_model_len,
        asked,
        prompt_length,
        serving.default_sampling_params,
        serving.override_max_tokens,
        truncate_prompt_tokens=truncation,
    )


def features(serving: ServingRender, engine_input: Json, payload: str) -> Features | None:
    if engine_input["type"] != "multimodal":
        return None
    spans, end = engine_input["mm_placeholders"], 0
    for start, length in sorted((s.offset, s.length) for some in spans.values() for s in some):
        # vLLM allows some overlaps, by a rule that it checks for every token of every span.
        if start < end or length < 1:
            raise StepAside("spans")
        end = start + length
    hashes = engine_input["mm_hashes"]
    if end > len(engine_input["prompt_token_ids"]) or hashes.keys() != spans.keys():
        raise StepAside("spans")
    if payload != "none":
        return features_as_json(serving._extract_mm_features(engine_input, mm_payload=payload))
    placeholders = {modality: list(map(span_as_json, some)) for modality, some in spans.items()}
    return _EMPTY_FEATURES | {"mm_hashes": hashes, "mm_placeholders": placeholders}


def reply_without_tokens(
    serving: ServingRender,
    body: Body,
    request_id: str,
    engine_input: Json,
    sampling: SamplingParams,
) -> Any:
    kv_transfer, ec_transfer = hoist_transfer_params(sampling)
    is_chat = isinstance(body, ChatCompletionRequest)
    return _Reply(
        request_id=request_id,
        token_ids=[0],
        token_offsets=engine_input.get("prompt_token_offsets"),
        sampling_params=sampling,
        kv_transfer_params=kv_transfer,
        ec_transfer_params=ec_transfer,
        stream=bool(body.stream),
        stream_options=body.stream_options if body.stream else None,
        **{key: vars(body)[key] for key in _COPIED_FIELDS},
        **(_parser_settings(serving, body, engine_input["prompt_token_ids"]) if is_chat else {}),
    )


def reasoning_parser(serving: ServingRender, body: ChatCompletionRequest, reasoning: Any) -> Any:
    """`reasoning` is the reply's `reasoning_parser_kwargs`."""
    return serving.online_renderer.parser(
        serving.online_renderer.renderer.get_tokenizer(),
        body.tools,
        chat_template_kwargs=reasoning.chat_template_kwargs,
        model_config=serving.model_config,
    )


def _parser_settings(
    serving: ServingRender, body: ChatCompletionRequest, ids: Sequence[int]
) -> Json:
    variables = serving.online_renderer.effective_chat_template_kwargs(body)
    reasoning = serving._reasoning_parser_kwargs(variables)
    parser = reasoning and reasoning_parser(serving, body, reasoning)
    return {
        "reasoning_ended": body.resolve_reasoning_ended(parser, ids),
        "reasoning_parser_kwargs": reasoning,
        "parse_context": serving._build_parse_context(body, variables),
    }
