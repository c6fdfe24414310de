"""Reads and checks the generation service's requests."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass

import msgspec

from tokenside.v1 import generation_pb2 as pb
from tokenside.v1.prompt_pb2 import RenderedPrompt

from ..core.errors import Reason, RequestError
from ..core.generation import Chunking, GenerationRequest, MediaInput
from ..core.json_text import check_is_text, read_object
from ..core.requests import Api, Json
from ..core.results import Fingerprint
from ..core.routes import API_OF_PATH
from ..core.settings import Limits

_FIXES = {
    "vocabulary": "the model or --tokenizer",
    "processor": "the model, --mm-processor-kwargs or --media-io-kwargs",
    "dtype": "--dtype",
    "hash_model": "MODEL as launched (see --hash-model) or --mm-hasher-algorithm",
}


@dataclass
class _Rest:
    """What the engine takes from `GenerationSettings.request_json`."""

    priority: int = 0
    reasoning_ended: bool | None = None
    reasoning_parser_kwargs: Json | None = None
    kv_transfer_params: Json | None = None
    ec_transfer_params: Json | None = None


def read_request(
    message: pb.GenerateRequest, own: Fingerprint, chunking: Chunking
) -> GenerationRequest:
    prompt, sampling, settings = message.prompt, message.sampling, message.prompt.generation
    if not prompt.token_ids:
        raise RequestError("prompt.token_ids is empty.", "prompt.token_ids")
    _check_fingerprint(prompt, own)
    try:
        rest = msgspec.convert(_object(settings.request_json, "generation.request_json"), _Rest)
    except msgspec.ValidationError as error:
        raise RequestError(str(error), "prompt.generation.request_json") from None
    priority = sampling.priority if sampling.HasField("priority") else rest.priority
    if abs(priority) >= 1 << 63:
        raise RequestError("priority does not fit 64 bits.", "prompt.generation.request_json")
    salt = sampling.cache_salt if sampling.HasField("cache_salt") else prompt.cache_salt
    rendered = _object(settings.sampling_params_json, "generation.sampling_params_json")
    if transfer := {
        key: value for key, value in asdict(rest).items() if "transfer" in key and value
    }:
        extra = rendered.get("extra_args")
        rendered["extra_args"] = (extra if isinstance(extra, dict) else {}) | transfer
    options = prompt.media_options
    return GenerationRequest(
        token_ids=prompt.token_ids[:],
        sampling=_sampling(sampling),
        rendered_sampling=rendered,
        set_by_client=settings.set_by_client[:],
        media=_media(prompt),
        mm_processor_kwargs=_object(options.mm_processor_kwargs_json, "media_options"),
        media_io_kwargs=_object(options.media_io_kwargs_json, "media_options"),
        parse_context=_object(settings.parse_context_json, "generation.parse_context_json") or None,
        reasoning_ended=rest.reasoning_ended,
        reasoning_parser_kwargs=rest.reasoning_parser_kwargs,
        model=sampling.lora if sampling.HasField("lora") else prompt.model,
        cache_salt=salt or None,
        priority=priority,
        chunking=_chunking(message.chunking, chunking),
        whole=message.whole,
    )


def read_prompts(
    message: pb.RespondRequest, own: Fingerprint, chunking: Chunking
) -> list[GenerationRequest]:
    count = len(message.prompts)
    if not count or (count > 1 and API_OF_PATH[message.path] != "completion"):
        raise RequestError(f"{message.path} cannot have {count} prompts.", "prompts")
    return [read_request(pb.GenerateRequest(prompt=one), own, chunking) for one in message.prompts]


def read_client_request(
    message: pb.RespondRequest, onward: Mapping[str, str]
) -> tuple[Api, Json, dict[str, str]]:
    """Its API, body and headers. It gets the call's ID and trace, from `onward`."""
    if (api := API_OF_PATH.get(message.path)) is None:
        raise RequestError(f"path must be one of {', '.join(API_OF_PATH)}.", "path")
    body = read_object(message.body_json, "body", Limits())
    headers = {name.lower(): value for name, value in message.headers.items()}
    trace = dict(onward)
    call_id = trace.pop("x-request-id")
    if api == "responses":  # vLLM reads no header there.
        body.setdefault("request_id", f"resp_{call_id}")
    elif api == "messages" or "request_id" not in body:
        headers.setdefault("x-request-id", call_id)
    return api, body, headers | trace


def _check_fingerprint(prompt: RenderedPrompt, own: Fingerprint) -> None:
    parts = ["vocabulary"]
    if prompt.features:
        # Tensors come with their hashes, while a source is hashed and processed here.
        parts += ["processor", "dtype" if all(f.tensors for f in prompt.features) else "hash_model"]
    theirs = {field.name: value for field, value in prompt.fingerprint.ListFields()}
    for part in parts:
        if part in theirs and theirs[part] != (ours := asdict(own)[part]):
            raise RequestError(
                f"The prompt's {part} is {theirs[part]}, and this model's is {ours or 'none'}: "
                f"the sidecar and this server differ in {_FIXES[part]}.",
                f"prompt.fingerprint.{part}",
                Reason.FINGERPRINT_MISMATCH,
            )


def _media(prompt: RenderedPrompt) -> list[MediaInput]:
    items, end = [], 0
    for index, one in enumerate(prompt.features):
        mask = one.is_embed[:]
        uuid = one.uuid if one.HasField("uuid") else None
        item = MediaInput(
            index,
            one.modality,
            one.hash,
            one.offset,
            one.length,
            mask,
            one.tensors,
            one.source,
            uuid,
        )
        if not (item.tensors or item.source):
            raise item.error("has neither tensors nor source. Render with a media_payload")
        if not item.hash:
            raise item.error("has no hash")
        if item.offset < end or (end := item.offset + item.length) > len(prompt.token_ids):
            raise item.error(
                "has a span that overlaps the one before it or passes the prompt's end"
            )
        if len(mask) not in (0, item.length) or not item.embeddings:
            raise item.error("has a span that is empty or does not match its is_embed")
        items.append(item)
    return items


def _sampling(sampling: pb.Sampling) -> Json:
    values: Json = {field.name: value for field, value in sampling.ListFields()}
    for key in ("lora", "priority", "cache_salt", "structured_output"):
        values.pop(key, None)
    for key, kind in (("stop", list), ("stop_token_ids", list), ("logit_bias", dict)):
        if key in values:
            values[key] = kind(values[key])
    if sampling.HasField("structured_output"):
        forms = sampling.structured_output.ListFields()
        values["structured_outputs"] = {f.name.removesuffix("_schema"): v for f, v in forms}
    return values


def _chunking(asked: pb.Chunking, default: Chunking) -> Chunking:
    if asked.factor and not 1 <= asked.factor < math.inf:
        raise RequestError(f"chunking.factor is {asked.factor}, not at least 1.", "chunking.factor")
    return Chunking(
        asked.min_tokens or default.chunk_min,
        asked.factor or default.chunk_factor,
        asked.max_tokens or default.chunk_max,
    )


def _object(text: str, field: str) -> Json:
    value = read_object(text, f"prompt.{field}", Limits()) if text else {}
    check_is_text(value, f"prompt.{field}")
    return value
