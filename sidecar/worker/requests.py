"""Turns a call's bytes into a `RenderRequest`, whether they came over gRPC or HTTP."""

from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from tokenside.v1 import render_pb2 as pb

from ...core.errors import RequestError
from ...core.json_text import read_body
from ...core.requests import Adapter, Api, BlockHashing, Payload, RenderRequest
from ...core.routes import GRPC_METHODS, INPUT_TOKENS_PATH, ROUTES
from ...core.settings import Limits
from ...providers.render import typed
from ...providers.upstream.stock.token_routes import is_a_chat_to_tokenize
from ...serving.messages import parse
from ..ipc.frames import Body, Work

_PAYLOADS: dict[int, Payload] = {
    pb.MEDIA_PAYLOAD_UNSPECIFIED: "none",
    pb.MEDIA_PAYLOAD_NONE: "none",
    pb.MEDIA_PAYLOAD_METADATA: "metadata",
    pb.MEDIA_PAYLOAD_TENSORS: "tensors",
    pb.MEDIA_PAYLOAD_SOURCE: "source",
}


class _ToTokenize(msgspec.Struct):
    prompt: msgspec.Raw = msgspec.Raw()
    messages: msgspec.Raw = msgspec.Raw()
    continue_final_message: msgspec.Raw = msgspec.Raw()


def from_call(job: Work, body: Body, limits: Limits) -> RenderRequest:
    route = ROUTES[job.route]
    api = route.api or _api_to_tokenize(bytes(body), limits)
    if job.route == "Tokenize":  # It is `/tokenize`, with the same fields under other names.
        asked = parse(pb.TokenizeRequest, body)
        special = asked.add_special_tokens or not asked.HasField("add_special_tokens")
        fields = {"model": asked.model, "prompt": asked.text, "add_special_tokens": special}
        return RenderRequest(api, fields.copy, payload="none", only_tokens=True)
    if job.route == INPUT_TOKENS_PATH:  # vLLM lacks the route, so it is a render with no IDs.
        _refuse_a_stored_conversation(text := bytes(body), limits)
        return RenderRequest(api, text, payload="none", omit_ids=True)
    if route.action == "render_tokens":
        return RenderRequest(api, bytes(body), payload="none", only_tokens=True)
    if job.route in GRPC_METHODS:
        request = _from_message(api, parse(getattr(pb, f"{job.route}Request"), body), limits)
    else:
        request = RenderRequest(api, bytes(body), want_generation=True)
    request.request_id = job.call_id if job.id_is_given else None
    return request


def _refuse_a_stored_conversation(text: bytes, limits: Limits) -> None:
    """vLLM lacks that field of OpenAI's, so the count would silently leave the history out."""
    if b'"conversation"' in text and read_body(text, limits).get("conversation"):
        raise RequestError("conversation is not supported. Send the whole history.", "conversation")


def _api_to_tokenize(text: bytes, limits: Limits) -> Api:
    """`/tokenize` takes a text or a chat. Only a body with fields of both needs vLLM to decide."""
    with suppress(ValueError, RecursionError):  # Python's parser takes more.
        given = msgspec.json.decode(text, type=_ToTokenize)
        if not given.prompt:
            return "chat" if given.messages else "completion"
        if not (given.messages or given.continue_final_message):  # A chat's check may refuse it.
            return "completion"
    return "chat" if is_a_chat_to_tokenize(read_body(text, limits)) else "completion"


def from_batch_item(item: pb.BatchItem, limits: Limits) -> RenderRequest:
    if (api := item.WhichOneof("request")) is None:
        raise RequestError("The item is empty. Set one request in it.", "items")
    return _from_message(api, getattr(item, api), limits)  # The fields have the APIs' names.


def _from_message(api: Api, message: Any, limits: Limits) -> RenderRequest:
    request = RenderRequest(
        api, message.anthropic_json if api == "messages" else message.openai_json
    )
    if not request.body and api in ("chat", "completion"):
        match message.WhichOneof("request"):
            case "chat":
                request.body = typed.TypedChat(message.chat, request.attachments, limits)
            case "completion":
                request.body = partial(typed.completion_body, message.completion, limits)
            case None:
                raise RequestError(f"The request is empty. Set {api} or openai_json.", "request")
    options: pb.RenderOptions = message.options
    if options.media_payload not in _PAYLOADS:
        raise RequestError(
            f"options.media_payload is {options.media_payload}, which this version lacks.",
            "options.media_payload",
        )
    request.payload, request.model = _PAYLOADS[options.media_payload], options.model
    request.want_text, request.want_generation = options.return_text, options.return_generation
    request.omit_ids = options.omit_token_ids
    if options.HasField("lora"):
        if not options.lora.name:
            raise RequestError("Set the name under which the engine has it.", "options.lora.name")
        request.adapter = Adapter(options.lora.name, options.lora.path)
    if options.HasField("block_hashes"):
        how = options.block_hashes
        request.block_hashing = BlockHashing(
            how.block_size,
            how.algorithm,
            how.lookahead_tokens,
            how.tower_connector_lora,
            how.ignore_flags,
        )
    return request
