"""The render service's gRPC methods and HTTP routes."""

from functools import partial

from aiohttp import web

from tokenside.v1 import render_pb2

from ..core.errors import Reason, RequestError
from ..core.fast_paths import FAST_PATHS
from ..core.model_files import ModelFile
from ..core.results import ModelInfo
from ..core.settings import QueueSettings, RenderSettings, ServerSettings
from ..serving.calls import Call
from ..serving.grpc_server import Unary
from ..serving.messages import parse
from ..serving.model_list import model_info, models_response
from ..serving.server import Server
from .frames import Kind
from .front import Front

_METHODS = {
    "RenderChat": Kind.GRPC_CHAT,
    "RenderCompletion": Kind.GRPC_COMPLETION,
    "RenderMessages": Kind.GRPC_MESSAGES,
    "RenderResponses": Kind.GRPC_RESPONSES,
    "RenderBatch": Kind.GRPC_BATCH,
    "Tokenize": Kind.GRPC_TOKENIZE,
    "Detokenize": Kind.GRPC_DETOKENIZE,
}
_ROUTES = {
    "/v1/chat/completions/render": Kind.HTTP_CHAT,
    "/v1/completions/render": Kind.HTTP_COMPLETION,
    "/v1/messages/render": Kind.HTTP_MESSAGES,
    "/v1/responses/render": Kind.HTTP_RESPONSES,
}


async def serve(
    listeners: ServerSettings,
    settings: RenderSettings,
    files: tuple[ModelFile, ...],
    queue: QueueSettings,
) -> None:
    server = Server("tokenside-render", listeners, by_model=bool(settings.models))
    front = Front(settings, files, queue, server.set_healthy)

    async def info(_call: Call, request: bytes) -> bytes:
        name, served = (
            parse(render_pb2.GetModelInfoRequest, request).model,
            front.models.described(),
        )
        reply = (
            _described(_named(name, served))
            if name or served
            else render_pb2.GetModelInfoResponse()
        )
        if settings.models and not name:
            reply.models.extend(map(_described, served))
        return reply.SerializeToString()

    async def models(_call: Call, _request: web.Request) -> web.Response:
        return models_response(*map(model_info, front.models.described()))

    async def render(kind: Kind, call: Call, request: web.Request) -> web.Response:
        reply = await front.answer(kind, call, await server.http.read_json(call, request))
        return web.Response(body=reply, content_type="application/json")

    methods: dict[str, Unary] = {
        name: partial(front.answer, kind) for name, kind in _METHODS.items()
    }
    methods["GetModelInfo"] = info
    server.grpc.add_service(
        render_pb2.DESCRIPTOR.services_by_name["RenderService"],
        {name: server.grpc.unary(name, handle) for name, handle in methods.items()},
    )
    for path, kind in _ROUTES.items():
        server.http.add_route("POST", path, partial(render, kind))
    server.http.add_route("GET", "/v1/models", models)
    await server.run(front)


def _named(name: str, served: list[ModelInfo]) -> ModelInfo:
    for model in served:
        if not name or name in (*model.served_names, *model.loras):
            return model
    raise RequestError(f"The model `{name}` does not exist.", "model", Reason.MODEL_NOT_FOUND)


def _described(info: ModelInfo) -> render_pb2.GetModelInfoResponse:
    reply = model_info(info)
    for path in FAST_PATHS:
        reason = info.paths_off.get(path, "")
        reply.fast_paths.add(name=path, enabled=not reason, reason=reason)
    return reply
