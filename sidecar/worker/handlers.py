"""Answers a job: from the bytes of its request to the bytes of its reply."""

from dataclasses import asdict
from time import thread_time
from typing import Any

from google.rpc.code_pb2 import Code

from tokenside.v1 import render_pb2 as pb
from tokenside.v1.prompt_pb2 import Fingerprint

from ...core.errors import Reason, RequestError
from ...core.faults import internal_error
from ...core.limits import check_value_count
from ...core.requests import RenderRequest
from ...core.results import Rendered, Report
from ...core.routes import GRPC_METHODS, INPUT_TOKENS_PATH, ROUTES
from ...core.settings import MIB
from ...providers.render.catalog import Catalog
from ...providers.render.model import Model
from ...providers.render.run import Run
from ...serving.messages import parse
from ..ipc.frames import Body, Work
from . import replies, requests

_SECONDS_AN_ITEM, _SECONDS_A_PIECE = 2e-4, 2e-5


class Handlers:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._limits = catalog, catalog.limits
        self._fingerprints = {
            model: Fingerprint(**asdict(model.info.fingerprint)) for model in catalog.models
        }

    async def answer(self, job: Work, body: Body, run: Run) -> bytes:
        """Raises `RequestError` for a refusal. Any other exception is a fault of Tokenside's."""
        match ROUTES[job.route].action:
            case "ids_to_text":
                return await self._detokenize(job, parse(pb.DetokenizeRequest, body), run)
            case "render_batch":
                return await self._batch(job, parse(pb.RenderBatchRequest, body), run)
            case "ask_vllm":
                model = self._catalog.for_request(RenderRequest("chat", text := bytes(body)))
                return await _begin_on(model, job, run).vllm_routes.answer(job.route, text, run)
        return await self._render(job, requests.from_call(job, body, self._limits), run)

    async def _render(self, job: Work, request: RenderRequest, run: Run) -> bytes:
        model = _begin_on(self._catalog.for_request(request), job, run)
        results = await model.render(request, run)
        if job.route == "Tokenize":
            return replies.as_token_ids_field(results[0].token_ids)
        if job.route in GRPC_METHODS:
            self._add_prompts(reply := getattr(pb, f"{job.route}Response")(), model, results)
            return reply.SerializeToString()
        if job.route == INPUT_TOKENS_PATH:
            return replies.as_input_tokens(results[0])
        if request.only_tokens and request.api == "messages":
            return replies.as_count(results[0])
        if request.only_tokens:
            return replies.as_tokens(results[0], model.info.max_model_len)
        if request.api == "completion":
            return b"[%s]" % b",".join(map(replies.as_json, results))
        return replies.as_json(results[0])

    async def _batch(self, job: Work, batch: pb.RenderBatchRequest, run: Run) -> bytes:
        if len(batch.items) > self._limits.max_batch:
            raise RequestError(
                f"items has {len(batch.items)} entries, and the limit is {self._limits.max_batch}. "
                "Send fewer, or raise --max-batch.",
                "items",
                Reason.LIMIT_EXCEEDED,
            )
        pieces, room = list[bytes](), self._limits.max_reply_mb * MIB
        run.media.supervisor.expect(len(batch.items) * _SECONDS_AN_ITEM)
        for index, item in enumerate(batch.items):
            # An audit needs its item's downloads, and only the job's own `media` outlasts the job.
            media = run.media if index == audited_item(job, batch) else run.media.for_next_request()
            own, start = Run(run.paths, media), thread_time()
            try:
                if room < 0:
                    raise _reply_is_full()
                request = requests.from_batch_item(item, self._limits)
                model = self._catalog.for_request(request)
                own.report = _report_for(model, run.report)
                results = await _begin_on(model, job, own).render(request, own)
                self._add_prompts((reply := pb.RenderBatchResponse()).results.add(), model, results)
                piece = reply.SerializeToString()
                run.faults.extend(own.faults)
                if (room := room - len(piece)) < 0:
                    raise _reply_is_full()
            except RequestError as error:
                piece = _failed_item(error)
            except Exception as error:
                piece = _failed_item(internal_error(error, job.call_id))
            run.media.supervisor.expect(max(thread_time() - start - _SECONDS_AN_ITEM, 0))
            pieces.append(piece)
        return b"".join(pieces)  # Protobuf reads joined messages as one, with all their results.

    def _add_prompts(self, reply: Any, model: Model, results: list[Rendered]) -> None:
        for result in results:
            prompt = reply.prompts.add() if hasattr(reply, "prompts") else reply.prompt
            prompt.fingerprint.CopyFrom(self._fingerprints[model])
            replies.fill_prompt(prompt, result)

    async def _detokenize(self, job: Work, request: pb.DetokenizeRequest, run: Run) -> bytes:
        check_value_count(len(request.token_ids), self._limits)
        codec = _begin_on(self._catalog.by_name(request.model), job, run).detokenizer
        ids = request.token_ids[:]
        run.media.supervisor.expect(len(ids) * _SECONDS_A_PIECE * request.return_pieces)
        await codec.check_ids(request.model, ids)
        pieces = codec.pieces(ids) if request.return_pieces else None
        return pb.DetokenizeResponse(text=codec.decode(ids), pieces=pieces).SerializeToString()


def paths_on(model: Model, job: Work) -> frozenset[str]:
    """The model's fast paths, less those that have failed an audit."""
    return model.paths_on.difference(job.switched_off.get(model.name, ()))


def _begin_on(model: Model, job: Work, run: Run) -> Model:
    run.paths = paths_on(model, job).intersection(run.paths)
    run.report.model = model.name
    return model


def _report_for(model: Model, first: Report) -> Report:
    """A batch has one report for each of its models."""
    for report in (first, *first.others):
        if report.model in ("", model.name):
            return report
    first.others.append(Report())
    return first.others[-1]


def audited_item(job: Work, batch: pb.RenderBatchRequest) -> int:
    """An audit of a batch checks one item, so that it costs one stock render."""
    return job.id % len(batch.items)


def _reply_is_full() -> RequestError:
    message = "The reply is full (--max-reply-mb). Send this in another batch."
    return RequestError(message, None, Reason.BODY_TOO_LARGE)


def _failed_item(error: RequestError) -> bytes:
    failure = (reply := pb.RenderBatchResponse()).results.add().error
    failure.code = Code.Value(error.reason.code)
    failure.message, failure.reason = error.message, error.reason.name
    failure.field = (error.field or "").removeprefix("body.")
    return reply.SerializeToString()
