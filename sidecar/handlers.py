"""In a worker: from a job's bytes to its reply's bytes."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from google.rpc.code_pb2 import Code

from tokenside.v1 import prompt_pb2
from tokenside.v1 import render_pb2 as pb

from ..core.errors import Reason, RequestError
from ..core.json_text import write
from ..core.requests import Api, BlockHashing, Payload, RenderRequest
from ..core.results import Rendered
from ..providers.fast.check import paths_at_fault
from ..providers.model import Model
from ..providers.run import Run
from ..serving.messages import parse
from . import replies, typed
from .frames import Kind, Work

_HTTP: dict[Kind, Api] = {
    Kind.HTTP_CHAT: "chat",
    Kind.HTTP_COMPLETION: "completion",
    Kind.HTTP_MESSAGES: "messages",
    Kind.HTTP_RESPONSES: "responses",
}
_GRPC: dict[Kind, tuple[Api, Any, Any]] = {
    Kind.GRPC_CHAT: ("chat", pb.RenderChatRequest, pb.RenderChatResponse),
    Kind.GRPC_COMPLETION: ("completion", pb.RenderCompletionRequest, pb.RenderCompletionResponse),
    Kind.GRPC_MESSAGES: ("messages", pb.RenderMessagesRequest, pb.RenderMessagesResponse),
    Kind.GRPC_RESPONSES: ("responses", pb.RenderResponsesRequest, pb.RenderResponsesResponse),
}
_PAYLOADS: dict[int, Payload] = {
    pb.MEDIA_PAYLOAD_UNSPECIFIED: "none",
    pb.MEDIA_PAYLOAD_NONE: "none",
    pb.MEDIA_PAYLOAD_METADATA: "metadata",
    pb.MEDIA_PAYLOAD_TENSORS: "tensors",
    pb.MEDIA_PAYLOAD_SOURCE: "source",
}
_MAX_BATCH_REPLY_BYTES = 1 << 30  # Protobuf ends at 2 GiB, which 50 images' tensors can reach.


class Handlers:
    def __init__(self, model: Model) -> None:
        self._model, self._limits = model, model.settings.limits
        self._fingerprint = prompt_pb2.Fingerprint(**asdict(model.info.fingerprint))

    async def answer(self, job: Work, body: bytes, run: Run) -> bytes:
        match job.kind:
            case Kind.GRPC_TOKENIZE:
                return await self._tokenize(parse(pb.TokenizeRequest, body), run)
            case Kind.GRPC_DETOKENIZE:
                return await self._detokenize(parse(pb.DetokenizeRequest, body))
            case Kind.GRPC_BATCH:
                return await self._batch(parse(pb.RenderBatchRequest, body), run)
        request = self._request(job, body)
        results = await self._model.render(request, run)
        several = request.api == "completion"
        if job.kind in _HTTP:
            return write(
                list(map(replies.as_json, results)) if several else replies.as_json(results[0])
            )
        reply = _GRPC[job.kind][2]()
        for result in results:
            self._fill(reply.prompts.add() if several else reply.prompt, result)
        return reply.SerializeToString()

    async def audit(self, job: Work, body: bytes, run: Run) -> list[str]:
        if job.kind is Kind.GRPC_BATCH:
            items = parse(pb.RenderBatchRequest, body).items or [pb.BatchItem()]
            request = self._from_item(items[job.id % len(items)])
        else:
            request = self._request(job, body)
        return await paths_at_fault(self._model, replace(request, payload="none"), run)

    async def _batch(self, batch: pb.RenderBatchRequest, run: Run) -> bytes:
        if len(batch.items) > self._limits.max_batch:
            raise RequestError(
                f"items has {len(batch.items)} entries, and the limit is {self._limits.max_batch}. "
                "Send fewer, or raise --max-batch.",
                "items",
                Reason.LIMIT_EXCEEDED,
            )
        reply, size = pb.RenderBatchResponse(), 0
        for item in batch.items:
            outcome = reply.results.add()
            try:
                if size > _MAX_BATCH_REPLY_BYTES:
                    raise RequestError(
                        "The reply is full. Send this in another batch.",
                        None,
                        Reason.BODY_TOO_LARGE,
                    )
                own = Run(run.limits, run.paths, run.report, run.waiting)
                for result in await self._model.render(self._from_item(item), own):
                    self._fill(outcome.prompts.add(), result)
                size += outcome.ByteSize() if own.images else 0
            except RequestError as error:
                outcome.error.code = Code.Value(error.reason.code)
                outcome.error.message, outcome.error.reason = error.message, error.reason.name
                outcome.error.field = (error.field or "").removeprefix("body.")
        return reply.SerializeToString()

    def _fill(self, prompt: prompt_pb2.RenderedPrompt, result: Rendered) -> None:
        replies.fill(prompt, result)
        prompt.fingerprint.CopyFrom(self._fingerprint)

    def _request(self, job: Work, body: bytes) -> RenderRequest:
        if job.kind in _HTTP:
            request = RenderRequest(_HTTP[job.kind], body, want_generation=True)
        else:
            api, message_type, _ = _GRPC[job.kind]
            request = self._from_message(api, parse(message_type, body))
        request.request_id = job.request_id
        return request

    def _from_item(self, item: pb.BatchItem) -> RenderRequest:
        if (api := item.WhichOneof("request")) is None:
            raise RequestError("The item is empty. Set one request in it.", "items")
        return self._from_message(api, getattr(item, api))  # The fields have the APIs' names.

    def _from_message(self, api: Api, message: Any) -> RenderRequest:
        request = RenderRequest(
            api, message.anthropic_json if api == "messages" else message.openai_json
        )
        if not request.body and api in ("chat", "completion"):
            match message.WhichOneof("request"):
                case "chat":
                    request.body = partial(
                        typed.chat_body, message.chat, request.inline, self._limits
                    )
                case "completion":
                    request.body = partial(typed.completion_body, message.completion, self._limits)
                case None:
                    raise RequestError(
                        f"The request is empty. Set {api} or openai_json.", "request"
                    )
        options: pb.RenderOptions = message.options
        if options.media_payload not in _PAYLOADS:
            raise RequestError(
                f"options.media_payload is {options.media_payload}, which this version lacks.",
                "options.media_payload",
            )
        request.payload, request.model = _PAYLOADS[options.media_payload], options.model
        request.want_text, request.want_generation = options.return_text, options.return_generation
        if options.HasField("block_hashes"):
            how = options.block_hashes
            request.block_hashing = BlockHashing(
                how.block_size,
                how.algorithm or "sha256",
                how.lookahead_tokens,
                how.tower_connector_lora,
            )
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
