"""In a worker: from a job's bytes to its reply's bytes."""

from dataclasses import asdict, replace
from functools import partial
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from tokenside.v1 import prompt_pb2
from tokenside.v1 import render_pb2 as pb

from ..core.errors import RequestError
from ..core.json_text import write
from ..core.requests import Api, Payload, RenderRequest
from ..providers.fast.check import paths_at_fault
from ..providers.model import Model
from ..providers.run import Run
from . import replies, typed
from .frames import Kind, Work

M = TypeVar("M", bound=Message)
_HTTP_APIS: dict[Kind, Api] = {Kind.HTTP_CHAT: "chat", Kind.HTTP_COMPLETION: "completion"}
_PAYLOADS: dict[int, Payload] = {
    pb.MEDIA_PAYLOAD_UNSPECIFIED: "none",
    pb.MEDIA_PAYLOAD_NONE: "none",
    pb.MEDIA_PAYLOAD_METADATA: "metadata",
    pb.MEDIA_PAYLOAD_TENSORS: "tensors",
    pb.MEDIA_PAYLOAD_SOURCE: "source",
}


class Handlers:
    def __init__(self, model: Model) -> None:
        self._model, self._limits = model, model.settings.limits
        self._fingerprint = prompt_pb2.Fingerprint(**asdict(model.info.fingerprint))

    async def answer(self, job: Work, body: bytes, run: Run) -> bytes:
        if job.kind is Kind.GRPC_TOKENIZE:
            return await self._tokenize(_parse(pb.TokenizeRequest, body), run)
        if job.kind is Kind.GRPC_DETOKENIZE:
            return await self._detokenize(_parse(pb.DetokenizeRequest, body))
        results = await self._model.render(self._request(job, body), run)
        reply: pb.RenderChatResponse | pb.RenderCompletionResponse
        match job.kind:
            case Kind.HTTP_COMPLETION:
                return write([replies.as_json(result) for result in results])
            case Kind.HTTP_CHAT:
                return write(replies.as_json(results[0]))
            case Kind.GRPC_COMPLETION:
                reply = pb.RenderCompletionResponse()
                prompts = [reply.prompts.add() for _ in results]
            case _:
                reply = pb.RenderChatResponse()
                prompts = [reply.prompt]
        for prompt, result in zip(prompts, results, strict=True):
            replies.fill(prompt, result)
            prompt.fingerprint.CopyFrom(self._fingerprint)
        return reply.SerializeToString()

    async def audit(self, job: Work, body: bytes) -> list[str]:
        request = replace(self._request(job, body), payload="none")
        return await paths_at_fault(self._model, request, job.paths)

    def _request(self, job: Work, body: bytes) -> RenderRequest:
        if api := _HTTP_APIS.get(job.kind):
            return RenderRequest(api, body, want_generation=True, request_id=job.request_id)
        message: pb.RenderChatRequest | pb.RenderCompletionRequest
        if job.kind is Kind.GRPC_CHAT:
            message = _parse(pb.RenderChatRequest, body)
            request = RenderRequest("chat", message.openai_json)
            typed_body = partial(typed.chat_body, message.chat, request.inline, self._limits)
        else:
            message = _parse(pb.RenderCompletionRequest, body)
            request = RenderRequest("completion", message.openai_json)
            typed_body = partial(typed.completion_body, message.completion, self._limits)
        form, options = message.WhichOneof("request"), message.options
        if form is None:
            raise RequestError(
                f"The request is empty. Set {request.api} or openai_json.", "request"
            )
        if form != "openai_json":
            request.body = typed_body
        if options.media_payload not in _PAYLOADS:
            raise RequestError(
                f"options.media_payload is {options.media_payload}, which this version lacks.",
                "options.media_payload",
            )
        request.payload = _PAYLOADS[options.media_payload]
        request.model, request.request_id = options.model, job.request_id
        request.want_text, request.want_generation = options.return_text, options.return_generation
        return request

    async def _tokenize(self, request: pb.TokenizeRequest, run: Run) -> bytes:
        special = request.add_special_tokens or not request.HasField("add_special_tokens")
        reply = pb.TokenizeResponse()
        ids = await self._model.codec.tokenize(request.model, request.text, special, run)
        replies.set_token_ids(reply, ids)
        return reply.SerializeToString()

    async def _detokenize(self, request: pb.DetokenizeRequest) -> bytes:
        codec, ids = self._model.codec, request.token_ids[:]
        await codec.check_ids(request.model, ids)
        pieces = codec.pieces(ids) if request.return_pieces else None
        return pb.DetokenizeResponse(text=codec.decode(ids), pieces=pieces).SerializeToString()


def _parse(kind: type[M], body: bytes) -> M:
    try:
        return kind.FromString(body)
    except DecodeError:
        raise RequestError(
            f"The message is not a valid {kind.DESCRIPTOR.full_name}. Are its strings UTF-8?"
        ) from None
