"""Answers Envoy's `Process` calls, with a request's body buffered or streamed both ways."""

from urllib.parse import unquote

from ...core.errors import RequestError
from ...core.requests import Api
from ...core.routes import API_OF_PATH
from ...serving.calls import Call
from ...serving.errors import anthropic_error_json, error_json
from ...serving.grpc_server import Receive, Send
from ...serving.inflate import BodyLimit, decoded_body
from ...serving.messages import parse
from ...serving.server import Server
from ...serving.stalls import Patience
from ..forwarding.rule import COUNT_HEADER, Rule
from . import ext_proc_pb2 as pb

_METADATA_NAMESPACE = "tokenside"
_DUPLEX = pb.Modes.FULL_DUPLEX_STREAMED
_PIECE_BYTES = 64 << 10  # As Envoy recommends.


def serve_processor(server: Server, rule: Rule, limit: BodyLimit) -> None:
    async def process(call: Call, receive: Receive, send: Send) -> None:
        await _Exchange(call, receive, send, rule, limit).run()

    service = pb.DESCRIPTOR.services_by_name["ExternalProcessor"]
    server.grpc.add_service(service, {"Process": server.grpc.duplex("Process", process)})


class _Exchange:
    """One HTTP request's way through the processor."""

    def __init__(
        self, call: Call, receive: Receive, send: Send, rule: Rule, limit: BodyLimit
    ) -> None:
        self._call, self._receive, self._send_bytes = call, receive, send
        self._rule, self._limit = rule, limit
        self._headers: dict[str, str] = {}
        self._api: Api | None = None

    async def run(self) -> None:
        if (first := await self._next(Patience.TIMEOUT)) is None:
            return
        try:
            await self._change_request(first)
        except RequestError as error:
            await self._send(_refusal(error, self._api))
            raise
        self._call.holding.resize(0)
        # Ending the call lets Envoy go on alone. But a response that it streams here must go back.
        while first.protocol_config.response_body_mode == _DUPLEX and (
            message := await self._next(Patience.ENDLESS)
        ):
            await self._send(_unchanged(message))

    async def _change_request(self, first: pb.ProcessingRequest) -> None:
        mode = _body_mode(first)
        given = first.request_headers.headers.headers
        self._headers = {one.key: one.raw_value.decode("latin-1") for one in given}
        self._api = _api_at(self._headers.get(":path", ""))
        self._call.headers = self._headers  # The client's trace goes on, as does its ID.
        self._call.adopt_id(self._headers.get("x-request-id"))
        answer = pb.ProcessingResponse()
        answer.request_headers.response.header_mutation.remove_headers.append(COUNT_HEADER)
        answer.request_headers.response.clear_route_cache = COUNT_HEADER in self._headers
        if first.request_headers.end_of_stream:
            await self._send(answer)
        elif mode == _DUPLEX:
            await self._change_streamed_body(answer)
        else:
            await self._send(answer)
            await self._change_buffered_body()

    async def _change_buffered_body(self) -> None:
        message = await self._next(Patience.ENDLESS)  # Envoy is waiting for the client.
        if message and message.HasField("request_body"):
            answer, sent = pb.ProcessingResponse(), message.request_body.body
            changes = answer.request_body.response
            changes.SetInParent()
            if (body := await self._apply_rule(sent, answer, changes)) is not sent:
                changes.body_mutation.body = body
                _set_header(changes.header_mutation, "content-length", len(body))
            await self._send(answer)

    async def _change_streamed_body(self, answer: pb.ProcessingResponse) -> None:
        """Holds back the `answer` about the headers, until the whole body has come."""
        pieces, size, has_trailers, is_whole = [], 0, False, False
        while not (is_whole or has_trailers):
            if (message := await self._next(Patience.TIMEOUT, size)) is None:
                return
            pieces.append(message.request_body.body)
            self._limit.check(size := size + len(pieces[-1]))
            is_whole = message.request_body.end_of_stream
            has_trailers = message.HasField("request_trailers")
        body = await self._apply_rule(b"".join(pieces), answer, answer.request_headers.response)
        await self._send(answer)
        for start in range(0, max(len(body), 1), _PIECE_BYTES):
            answer, end = pb.ProcessingResponse(), start + _PIECE_BYTES
            piece = answer.request_body.response.body_mutation.streamed_response
            piece.body, piece.end_of_stream = body[start:end], is_whole and end >= len(body)
            await self._send(answer)
        if has_trailers:
            await self._send(pb.ProcessingResponse(request_trailers=pb.Trailers()))

    async def _apply_rule(
        self, sent: bytes, answer: pb.ProcessingResponse, changes: pb.Changes
    ) -> bytes:
        """Gives the body to send on, and writes the count into `answer` and its `changes`."""
        if encoding := self._headers.get("content-encoding"):
            sent = await decoded_body(sent, encoding, self._call.holding, self._limit)
            changes.header_mutation.remove_headers.append("content-encoding")
        body, count = await self._rule.apply(self._call, self._api, sent)
        if count is not None:
            _set_header(changes.header_mutation, COUNT_HEADER, count)
            changes.clear_route_cache = True  # So that a route can match on the header.
            answer.dynamic_metadata.update({_METADATA_NAMESPACE: {"prompt_tokens": count}})
        return body

    async def _next(self, patience: Patience, held_bytes: int = 0) -> pb.ProcessingRequest | None:
        if (data := await self._receive(patience)) is None:
            return None
        self._call.holding.resize(held_bytes + len(data))
        return parse(pb.ProcessingRequest, data)

    async def _send(self, answer: pb.ProcessingResponse) -> None:
        await self._send_bytes(answer.SerializeToString())


def _body_mode(first: pb.ProcessingRequest) -> int:
    """In any other mode, a client's own IDs could reach the engine unseen."""
    has_modes = first.HasField("protocol_config")  # Envoy has told them since 1.34.
    mode = first.protocol_config.request_body_mode if has_modes else pb.Modes.BUFFERED
    sees_all = mode in (pb.Modes.BUFFERED, _DUPLEX) or first.request_headers.end_of_stream
    if first.HasField("request_headers") and sees_all:
        return mode
    raise RequestError(
        "Envoy's ext_proc filter must have request_header_mode SEND, and request_body_mode "
        "BUFFERED or FULL_DUPLEX_STREAMED.",
        status=500,
    )


def _api_at(target: str) -> Api | None:
    """The engine decodes a path, and a route may take a prefix off it."""
    path = unquote(target.partition("?")[0])
    return next((api for end, api in API_OF_PATH.items() if path.endswith(end)), None)


def _set_header(changes: pb.HeaderChanges, name: str, value: object) -> None:
    header = pb.Header(key=name, raw_value=str(value).encode())
    changes.set_headers.add(header=header, append_action=pb.HeaderChanges.OVERWRITE)


def _refusal(error: RequestError, api: Api | None) -> pb.ProcessingResponse:
    body = anthropic_error_json(error) if api == "messages" else error_json(error)
    refusal = pb.Refusal(status=pb.Refusal.Status(code=error.status), body=body)
    _set_header(refusal.headers, "content-type", "application/json")
    return pb.ProcessingResponse(immediate_response=refusal)


def _unchanged(message: pb.ProcessingRequest) -> pb.ProcessingResponse:
    answer, part = pb.ProcessingResponse(), message.WhichOneof("part")
    if part == "response_body":
        change = answer.response_body.response.body_mutation
        change.streamed_response.CopyFrom(message.response_body)
    elif part:
        getattr(answer, part).SetInParent()
    return answer
