"""The `reply` fast path: `ServingRender`'s checks and settings without its loop over the tokens.

vLLM's reply model validates each token ID in Python. Here the reply is built around one stand-in
token, and only if the caller wants its settings. Compare with `ServingRender` on each upgrade.
"""

from collections.abc import Sequence
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.scale_out.render.serving import ServingRender, _hoist_transfer_params
from vllm.entrypoints.scale_out.token_in_token_out.protocol import RenderedGenerateRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.multimodal.inputs import PlaceholderRange

from ...core.requests import Json
from ...core.results import Features, Rendered, Span
from ..refusals import from_reply
from ..run import StepAside
from .packed import pack


async def render_directly(
    serving: ServingRender, request: ChatCompletionRequest | CompletionRequest, settings: bool
) -> list[Rendered]:
    if request.use_beam_search or serving.model_config.is_encoder_decoder:
        raise StepAside("request")
    _unless_refused(await serving._check_model(request))
    online = serving.online_renderer
    chat = isinstance(request, ChatCompletionRequest)
    if chat:
        _, inputs = _unless_refused(await online.render_chat(request, skip_mm_cache=True))
    else:
        inputs = _unless_refused(await online.render_completion(request, skip_mm_cache=True))
    # Not through the attribute, which builds a deprecation warning at each read.
    asked = vars(request).get("max_completion_tokens")
    if asked is None:
        asked = vars(request)["max_tokens"]

    results = []
    for index, engine_input in enumerate(inputs):
        ids = engine_input.get("prompt_token_ids")
        if not ids or engine_input["type"] == "embeds":
            raise StepAside("no_tokens")
        max_tokens = get_max_tokens(
            serving.model_config.max_model_len,
            asked,
            len(ids),
            serving.default_sampling_params,
            serving.override_max_tokens,
            truncate_prompt_tokens=request.truncate_prompt_tokens,
        )
        sampling = request.to_sampling_params(max_tokens, serving.default_sampling_params)
        result = Rendered(pack(ids), _features(serving, engine_input, request.mm_payload), None)
        if settings or sampling.extra_args:  # vLLM checks those as it builds the reply.
            suffix = f"-{index}" if len(inputs) > 1 else ""
            transfer = _hoist_transfer_params(sampling)
            reply = RenderedGenerateRequest(
                request_id=f"{'chatcmpl' if chat else 'cmpl'}-{request.request_id}{suffix}",
                token_ids=[0],
                token_offsets=engine_input.get("prompt_token_offsets"),
                sampling_params=sampling,
                kv_transfer_params=transfer[0],
                ec_transfer_params=transfer[1],
                stream=bool(request.stream),
                stream_options=request.stream_options if request.stream else None,
                **{key: vars(request)[key] for key in _PASSED_ON},
                **(_parser_settings(serving, request, ids) if chat else {}),
            )
            if settings:
                result.generation = reply.model_dump(exclude={"token_ids", "features"})
        results.append(result)
    return results


_PASSED_ON = ("model", "return_token_ids", "cache_salt", "priority")


def _unless_refused(result: Any) -> Any:
    if isinstance(result, ErrorResponse):
        raise from_reply(result)
    return result


def _features(serving: ServingRender, engine_input: Json, payload: str) -> Features | None:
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
        return serving._extract_mm_features(engine_input, mm_payload=payload).model_dump()
    return {
        "mm_hashes": hashes,
        "mm_placeholders": {modality: list(map(_span, some)) for modality, some in spans.items()},
        "kwargs_data": None,
        "kwargs_refs": None,
        "mm_metadata": None,
    }


def _span(span: PlaceholderRange) -> Span:
    mask = None if span.is_embed is None else span.is_embed.tolist()
    return {"offset": span.offset, "length": span.length, "is_embed": mask}


def _parser_settings(
    serving: ServingRender, request: ChatCompletionRequest, ids: Sequence[int]
) -> Json:
    online = serving.online_renderer
    variables = online.effective_chat_template_kwargs(request)
    reasoning = serving._reasoning_parser_kwargs(variables)
    parser = reasoning and online.parser(
        online.renderer.tokenizer,
        request.tools,
        chat_template_kwargs=reasoning.chat_template_kwargs,
        model_config=serving.model_config,
    )
    return {
        "reasoning_ended": request.resolve_reasoning_ended(parser, ids),
        "reasoning_parser_kwargs": reasoning,
        "parse_context": serving._build_parse_context(request, variables),
    }
