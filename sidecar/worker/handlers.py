"""In a worker: from a job's bytes to its reply's bytes."""

from dataclasses import asdict
from time import thread_time
from typing import TYPE_CHECKING

from google.rpc.code_pb2 import Code

from tokenside.v1 import prompt_pb2
from tokenside.v1 import render_pb2 as pb

from ...core.errors import Reason, RequestError
from ...core.fast_paths import ALL_PATHS
from ...core.faults import internal_error
from ...core.limits import check_value_count
from ...core.requests import RenderRequest
from ...core.results import Rendered, Report
from ...core.settings import MIB
from ...providers.loading.optional import unavailable
from ...providers.render.catalog import Catalog
from ...providers.render.model import Model
from ...providers.render.run import Run
from ...providers.upstream.stock.serving import REPLIES_HAVE_MASKS
from ...serving.messages import parse
from ..ipc.frames import DECODING_ROUTES, Kind, Work
from . import decode, replies, wire

if TYPE_CHECKING:
    from ...providers.render.text import TextCodec

# Each reply has its prompts, results or IDs there, and so has a batch's result.
_FIRST_FIELD = 1
_SECONDS_AN_ITEM, _SECONDS_A_PIECE = 2e-4, 2e-5


class Handlers:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._limits = catalog, catalog.limits
        self._fingerprints = {
            model: prompt_pb2.Fingerprint(**asdict(model.info.fingerprint)).SerializeToString()
            for model in catalog.models
        }

    async def answer(self, job: Work, body: decode.Body, run: Run) -> list[bytes]:
        """In pieces. Raises `RequestError` for a refusal, and anything else for its own fault."""
        match job.kind:
            case Kind.GRPC_TOKENIZE:
                return await self._tokenize(job, parse(pb.TokenizeRequest, body.message), run)
            case Kind.GRPC_DETOKENIZE:
                return [await self._detokenize(job, parse(pb.DetokenizeRequest, body.message), run)]
            case Kind.GRPC_BATCH:
                return await self._batch(job, parse(pb.RenderBatchRequest, body.message), run)
        if job.kind in DECODING_ROUTES:
            model = _begin_on(self._catalog.for_request(RenderRequest("chat", body.json)), job, run)
            return [await model.decoder.answer(DECODING_ROUTES[job.kind], body.json, run)]
        request = decode.from_call(job, body, self._limits)
        model = _begin_on(self._catalog.for_request(request), job, run)
        results = await model.render(request, run)
        if job.kind is Kind.HTTP_TOKENIZE:
            return replies.as_tokens(results[0], model.info.max_model_len)
        if job.kind is Kind.HTTP_COUNT_TOKENS:
            return [replies.as_count(results[0])]
        if job.kind in decode.HTTP_APIS:
            bodies = [replies.as_json(result, REPLIES_HAVE_MASKS) for result in results]
            if request.api != "completion":
                return bodies[0]
            return [b"[", b",".join(map(b"".join, bodies)), b"]"]
        return self._prompts(model, results)

    async def _batch(self, job: Work, batch: pb.RenderBatchRequest, run: Run) -> list[bytes]:
        if len(batch.items) > self._limits.max_batch:
            raise RequestError(
                f"items has {len(batch.items)} entries, and the limit is {self._limits.max_batch}. "
                "Send fewer, or raise --max-batch.",
                "items",
                Reason.LIMIT_EXCEEDED,
            )
        reply, room = list[bytes](), self._limits.max_reply_mb * MIB
        run.media.supervisor.expect(len(batch.items) * _SECONDS_AN_ITEM)
        for index, item in enumerate(batch.items):
            # Only the job's own media outlasts it, so that goes to the item an audit would check.
            media = run.media if index == audited_item(job, batch) else run.media.for_next_request()
            own, start = Run(run.paths, media), thread_time()
            try:
                if room < 0:
                    raise _reply_is_full()
                request = decode.from_batch_item(item, self._limits)
                model = self._catalog.for_request(request)
                own.report = _report_for(model, run.report)
                results = await _begin_on(model, job, own).render(request, own)
                outcome = self._prompts(model, results)
                run.faults.extend(own.faults)
                if (room := room - sum(map(len, outcome))) < 0:
                    raise _reply_is_full()
            except RequestError as error:
                outcome = [_failure(error)]
            except Exception as error:
                outcome = [_failure(internal_error(error, job.call_id))]
            run.media.supervisor.expect(max(thread_time() - start - _SECONDS_AN_ITEM, 0))
            reply += wire.field(_FIRST_FIELD, *outcome)
        return reply

    def _prompts(self, model: Model, results: list[Rendered]) -> list[bytes]:
        pieces = []
        for result in results:
            pieces += wire.field(
                _FIRST_FIELD, *replies.as_prompt(result, self._fingerprints[model])
            )
        return pieces

    def _codec(self, name: str, job: Work, run: Run) -> "TextCodec":
        if (codec := _begin_on(self._catalog.by_name(name), job, run).codec) is None:
            raise unavailable("Tokenize and Detokenize")
        return codec

    async def _tokenize(self, job: Work, request: pb.TokenizeRequest, run: Run) -> list[bytes]:
        special = request.add_special_tokens or not request.HasField("add_special_tokens")
        ids = await self._codec(request.model, job, run).tokenize(
            request.model, request.text, special, run
        )
        return wire.field(_FIRST_FIELD, ids)

    async def _detokenize(self, job: Work, request: pb.DetokenizeRequest, run: Run) -> bytes:
        check_value_count(len(request.token_ids), self._limits)
        codec, ids = self._codec(request.model, job, run), request.token_ids[:]
        run.media.supervisor.expect(len(ids) * _SECONDS_A_PIECE * request.return_pieces)
        await codec.check_ids(request.model, ids)
        pieces = codec.pieces(ids) if request.return_pieces else None
        return pb.DetokenizeResponse(text=codec.decode(ids), pieces=pieces).SerializeToString()


def paths_on(model: Model, job: Work) -> frozenset[str]:
    off = job.switched_off.get(model.name)
    return model.paths_on.difference(off) if off else model.paths_on


def _begin_on(model: Model, job: Work, run: Run) -> Model:
    paths = paths_on(model, job)
    run.paths = paths if run.paths is ALL_PATHS else paths.intersection(run.paths)
    run.report.model = model.name
    return model


def _report_for(model: Model, first: Report) -> Report:
    """A batch has one for each of its models."""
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


def _failure(error: RequestError) -> bytes:
    outcome = pb.BatchResult()
    outcome.error.code = Code.Value(error.reason.code)
    outcome.error.message, outcome.error.reason = error.message, error.reason.name
    outcome.error.field = (error.field or "").removeprefix("body.")
    return outcome.SerializeToString()
