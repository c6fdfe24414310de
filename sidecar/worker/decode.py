"""In a worker: from a call's bytes to a `RenderRequest`, whichever way they came."""

from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from tokenside.v1 import render_pb2 as pb

from ...core.errors import RequestError
from ...core.json_text import read_body
from ...core.requests import Adapter, Api, BlockHashing, Payload, RenderRequest
from ...core.results import FilePlace
from ...core.settings import Limits
from ...providers.media.inline_files import InlineFile, JsonWithFiles, held_file
from ...providers.upstream.stock.token_routes import is_a_chat_to_tokenize
from ...serving.messages import parse
from ..ipc.frames import DECODING_ROUTES, Kind, Work
from . import typed, wire

HTTP_APIS: dict[Kind, Api] = {
    Kind.HTTP_CHAT: "chat",
    Kind.HTTP_COMPLETION: "completion",
    Kind.HTTP_MESSAGES: "messages",
    Kind.HTTP_RESPONSES: "responses",
}
TOKEN_ROUTES = Kind.HTTP_TOKENIZE, Kind.HTTP_COUNT_TOKENS
_HTTP_KINDS = {*HTTP_APIS, *TOKEN_ROUTES, *DECODING_ROUTES}
_GRPC_REQUESTS: dict[Kind, tuple[Api, Any]] = {
    Kind.GRPC_CHAT: ("chat", pb.RenderChatRequest),
    Kind.GRPC_COMPLETION: ("completion", pb.RenderCompletionRequest),
    Kind.GRPC_MESSAGES: ("messages", pb.RenderMessagesRequest),
    Kind.GRPC_RESPONSES: ("responses", pb.RenderResponsesRequest),
}
_PAYLOADS: dict[int, Payload] = {
    pb.MEDIA_PAYLOAD_UNSPECIFIED: "none",
    pb.MEDIA_PAYLOAD_NONE: "none",
    pb.MEDIA_PAYLOAD_METADATA: "metadata",
    pb.MEDIA_PAYLOAD_TENSORS: "tensors",
    pb.MEDIA_PAYLOAD_SOURCE: "source",
}
_JSON_AND_OPTIONS_FIELDS = {
    kind: (
        message.ANTHROPIC_JSON_FIELD_NUMBER
        if api == "messages"
        else message.OPENAI_JSON_FIELD_NUMBER,
        message.OPTIONS_FIELD_NUMBER,
    )
    for kind, (api, message) in _GRPC_REQUESTS.items()
}
_SMALLEST_TO_CUT_BYTES = 16 << 10


class Body(msgspec.Struct, gc=False):
    """A job's bytes."""

    message: bytes = b""
    """A gRPC call's."""
    json: bytes = b""
    """An HTTP call's, or what was cut out of a large `message`."""
    json_start: int = 0
    """Its place in the job's bytes."""
    abridged: JsonWithFiles | None = None
    """In place of `json`."""


class _ToTokenize(msgspec.Struct):
    prompt: msgspec.Raw = msgspec.Raw()
    messages: msgspec.Raw = msgspec.Raw()
    continue_final_message: msgspec.Raw = msgspec.Raw()


_decode_fields = msgspec.json.Decoder(_ToTokenize).decode


def copy_body(kind: Kind, frame: memoryview) -> Body:
    """The only copy that is made of a large request's JSON."""
    if parts := _place_of_json(kind, frame):
        return Body(parts[1], bytes(frame[parts[0]]), parts[0].start)
    return Body(bytes(frame))


def copy_around(gaps: list[FilePlace], kind: Kind, frame: memoryview) -> Body | None:
    """For a frame whose `gaps` hold old bytes in place of images. None if it must come whole."""
    if not (parts := _place_of_json(kind, frame)):
        return None
    place, message = parts
    pieces, at = list[bytes | InlineFile](), place.start
    for start, size, number in gaps:
        file = held_file(number)
        if not (file and at < start and start + size < place.stop):
            return None
        pieces += bytes(frame[at:start]), file
        at = start + size
    pieces.append(bytes(frame[at : place.stop]))
    return Body(message, json_start=place.start, abridged=JsonWithFiles(pieces))


def places_in_job(body: Body, in_json: list[FilePlace]) -> list[FilePlace]:
    """Those that `copy_around` could do without."""
    if not (body.json or body.abridged):
        return []
    return [(body.json_start + start, size, number) for start, size, number in in_json]


def _place_of_json(kind: Kind, frame: memoryview) -> tuple[slice, bytes] | None:
    """With the rest of the message. None if it is left to protobuf."""
    if kind in _HTTP_KINDS:
        return slice(0, len(frame)), b""
    fields = _JSON_AND_OPTIONS_FIELDS.get(kind) if len(frame) >= _SMALLEST_TO_CUT_BYTES else None
    parts = fields and wire.cut_out(frame, *fields)
    return parts if parts and parts[0].start < parts[0].stop else None


def from_call(job: Work, body: Body, limits: Limits) -> RenderRequest:
    if job.kind is Kind.HTTP_COUNT_TOKENS:
        return RenderRequest("messages", body.json, payload="none", only_tokens=True)
    if job.kind is Kind.HTTP_TOKENIZE:
        api = _api_to_tokenize(body.json, limits)
        return RenderRequest(
            api, body.json, payload="none", only_tokens=True, want_ids_as_json=True
        )
    json = body.abridged or body.json
    if job.kind in HTTP_APIS:
        request = RenderRequest(
            HTTP_APIS[job.kind], json, want_generation=True, want_ids_as_json=True
        )
    else:
        api, message_type = _GRPC_REQUESTS[job.kind]
        request = _from_message(api, parse(message_type, body.message), limits, json)
    request.request_id = job.call_id if job.id_is_given else None
    return request


def _api_to_tokenize(text: bytes, limits: Limits) -> Api:
    """`/tokenize` takes a text or a chat. Most bodies show which without being parsed."""
    if b'"prompt"' not in text and b'"messages"' in text:
        return "chat"
    with suppress(ValueError, RecursionError):  # Python's parser takes more.
        given = _decode_fields(text)
        if not given.prompt:
            return "chat" if given.messages else "completion"
        if not (given.messages or given.continue_final_message):  # A chat's check may refuse it.
            return "completion"
    return "chat" if is_a_chat_to_tokenize(read_body(text, limits)) else "completion"


def from_batch_item(item: pb.BatchItem, limits: Limits) -> RenderRequest:
    if (api := item.WhichOneof("request")) is None:
        raise RequestError("The item is empty. Set one request in it.", "items")
    return _from_message(api, getattr(item, api), limits)  # The fields have the APIs' names.


def _from_message(
    api: Api, message: Any, limits: Limits, json: bytes | JsonWithFiles = b""
) -> RenderRequest:
    request = RenderRequest(
        api, json or (message.anthropic_json if api == "messages" else message.openai_json)
    )
    if not request.body and api in ("chat", "completion"):
        match message.WhichOneof("request"):
            case "chat":
                request.body = typed.Chat(message.chat, request.attachments, limits)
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
