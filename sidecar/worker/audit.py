"""Compares a reply that the worker has sent with what stock vLLM makes of the same request."""

from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import pybase64

from tokenside.v1 import render_pb2 as pb
from tokenside.v1.prompt_pb2 import RenderedPrompt

from ...core.errors import Reason, RequestError
from ...core.requests import Json, RenderRequest
from ...core.routes import GRPC_METHODS, ROUTES
from ...providers.media.connector import RequestMedia
from ...providers.media.image_files import is_damaged, pixel_count
from ...providers.media.urls import has_uuids
from ...providers.render.catalog import Catalog
from ...providers.render.check import Answer, Verdict, judge
from ...providers.render.model import Model
from ...providers.render.run import Run
from ..ipc.frames import Work
from . import requests
from .handlers import Handlers, audited_item, paths_on

# The fast paths lay out images that the stock path would need gigabytes to decode.
_MAX_PIXELS = 30_000_000
# These say nothing of the request, and may not come again.
_PASSING_FAILURES = (Reason.MEDIA_FETCH_FAILED, Reason.OVERLOADED, Reason.BODY_TOO_LARGE)


@dataclass(frozen=True, slots=True)
class Answered:
    job: Work
    body: bytes
    media: RequestMedia
    """Holds the files that were downloaded for the answer."""
    outcome: bytes | Reason
    """The reply as it was sent, or why the request was refused."""
    began_at: float


class _CannotTell(Exception):
    pass


class Auditor:
    def __init__(self, catalog: Catalog, handlers: Handlers) -> None:
        self._catalog, self._handlers = catalog, handlers

    async def audit(self, answered: Answered) -> tuple[str, Verdict]:
        """Gives the model's name, and the verdict."""
        name = ""
        try:
            answered = _one_request(answered)
            name = (model := self._model_of(answered)).name
            return name, await self._judge(answered, model)
        except (_CannotTell, RequestError):
            return name, Verdict("unknown")

    async def _judge(self, answered: Answered, model: Model) -> Verdict:
        job, image_files = answered.job, answered.media.files["image"]
        if sum(map(pixel_count, image_files)) > _MAX_PIXELS:
            raise _CannotTell

        async def render(paths: Set[str]) -> object:
            try:
                reply = await self._handlers.answer(job, answered.body, Run(paths, answered.media))
            except RequestError as error:
                return _comparable(job.route, error.reason, is_stock=not paths)
            return _comparable(job.route, reply, is_stock=not paths)

        def may_differ() -> bool:
            # A uuid's answer depends on what each path has seen under it before. Damage that only
            # a full decode finds is the one difference that is allowed.
            return self._has_uuids(answered, model) or any(map(is_damaged, image_files))

        sent = _comparable(job.route, answered.outcome)
        return await judge(
            Answer(sent, paths_on(model, job), answered.began_at), render, may_differ
        )

    def _model_of(self, answered: Answered) -> Model:
        if len(self._catalog.models) == 1:
            return self._catalog.models[0]
        return self._catalog.for_request(self._request(answered))

    def _has_uuids(self, answered: Answered, model: Model) -> bool:
        try:
            return has_uuids(model.reader.plain_body(self._request(answered)))
        except RequestError:
            return False

    def _request(self, answered: Answered) -> RenderRequest:
        if answered.job.route == "RenderBatch":
            item = pb.RenderBatchRequest.FromString(answered.body).items[0]
            return requests.from_batch_item(item, self._catalog.limits)
        return requests.from_call(answered.job, answered.body, self._catalog.limits)


def _one_request(answered: Answered) -> Answered:
    """Cuts a batch, and its reply, down to the item that is to be checked."""
    if answered.job.route != "RenderBatch":
        return answered
    if not (isinstance(answered.outcome, bytes) and answered.outcome):
        raise _CannotTell  # It was empty, or refused as a whole: nothing was rendered.
    batch = pb.RenderBatchRequest.FromString(answered.body)
    index = audited_item(answered.job, batch)
    result = pb.RenderBatchResponse.FromString(answered.outcome).results[index]
    return replace(
        answered,
        body=pb.RenderBatchRequest(items=[batch.items[index]]).SerializeToString(),
        outcome=pb.RenderBatchResponse(results=[result]).SerializeToString(),
    )


def _comparable(route: str, outcome: bytes | Reason, is_stock: bool = False) -> object:
    """The reply without the parts in which two right ones may differ, or a refusal's code."""
    if isinstance(outcome, Reason):
        if outcome in _PASSING_FAILURES or outcome is Reason.INTERNAL:
            raise _CannotTell
        if is_stock and outcome is Reason.LIMIT_EXCEEDED:  # Some limits bind only stock vLLM.
            raise _CannotTell
        return outcome.code
    if ROUTES[route].action == "render_tokens":
        return outcome
    if route not in GRPC_METHODS:
        reply = msgspec.json.decode(outcome)
        return list(map(_comparable_json, reply if isinstance(reply, list) else [reply]))
    if route == "RenderBatch":
        (result,) = pb.RenderBatchResponse.FromString(outcome).results
        if result.HasField("error"):
            return _comparable(route, Reason[result.error.reason], is_stock)
        return list(map(_comparable_prompt, result.prompts))
    reply = getattr(pb, f"{route}Response").FromString(outcome)
    prompts = reply.prompts if route == "RenderCompletion" else [reply.prompt]
    return list(map(_comparable_prompt, prompts))


def _comparable_json(reply: Json) -> Json:
    del reply["request_id"]  # Random, unless the client gave one.
    for key in ("kwargs_data", "mm_metadata"):
        for items in ((reply["features"] or {}).get(key) or {}).values():
            items[:] = [_tensors(pybase64.b64decode(item or "")) for item in items]
    return reply


def _comparable_prompt(prompt: RenderedPrompt) -> object:
    settings = msgspec.json.decode(prompt.generation.request_json or "{}")
    settings.pop("request_id", None)
    prompt.generation.ClearField("request_json")
    tensors = [(_tensors(one.tensors), _tensors(one.metadata)) for one in prompt.features]
    for feature in prompt.features:
        feature.tensors = feature.metadata = b""
    return prompt, settings, tensors


def _tensors(serialized: bytes) -> dict[str, Any]:
    """The tensors by name, without their places in a batch, which vLLM's cache decides."""
    elements = msgspec.msgpack.decode(serialized) if serialized else {}
    return {name: element["data"] for name, element in elements.items()}
