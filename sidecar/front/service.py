"""The render service's gRPC methods and HTTP routes."""

from functools import partial
from importlib.metadata import version

import msgspec
from aiohttp import web

from tokenside.v1 import render_pb2

from ...core.errors import Reason, RequestError
from ...core.fast_paths import FAST_PATHS
from ...core.json_text import write
from ...core.model_files import ModelFile
from ...core.results import ModelInfo
from ...core.routes import FINGERPRINT_PATH, GRPC_METHODS, SIDECAR_ROUTES
from ...core.settings import QueueSettings, RenderSettings, ServerSettings
from ...serving.calls import Call
from ...serving.grpc_server import Unary
from ...serving.json_routes import add_sidecar_routes
from ...serving.messages import parse
from ...serving.model_list import model_info, models_response
from ...serving.server import Server
from .front import Front
from .model_folder import ReadModels


class _ModelQuery(msgspec.Struct):
    model: str | None = None


async def serve(
    listeners: ServerSettings,
    settings: RenderSettings,
    files: tuple[ModelFile, ...],
    read_models: ReadModels,
    queue: QueueSettings,
) -> None:
    server = Server("tokenside-render", listeners, by_model=bool(settings.models))
    front = Front(settings, files, read_models, queue, server.set_healthy)

    vllm_version = write({"version": version("vllm")})

    async def info(_call: Call, request: bytes) -> bytes:
        front.models.check_there_is_one()
        name = parse(render_pb2.GetModelInfoRequest, request).model
        served = front.models.described()
        reply = _described(_named(name, served))
        if settings.models and not name:
            reply.models.extend(map(_described, served))
        return reply.SerializeToString()

    async def models(_call: Call, _request: web.Request) -> web.Response:
        front.models.check_there_is_one()
        return models_response(*map(model_info, front.models.described()))

    async def route(path: str, call: Call, body: bytes) -> bytes:
        if path == FINGERPRINT_PATH:
            front.models.check_there_is_one()
            return _render_fingerprint(body, front.models.described())
        return vllm_version if path == "/version" else await front.answer(path, call, body)

    async def call_route(call: Call, request: bytes) -> bytes:
        asked = parse(render_pb2.CallRouteRequest, request)
        if asked.path not in SIDECAR_ROUTES:
            message = f"There is no such route. The routes are: {', '.join(SIDECAR_ROUTES)}."
            raise RequestError(message, "path", Reason.ROUTE_NOT_FOUND)
        reply = await route(asked.path, call, asked.body_json or b"{}")
        return render_pb2.CallRouteResponse(body_json=reply).SerializeToString()

    methods: dict[str, Unary] = {name: partial(front.answer, name) for name in GRPC_METHODS}
    methods |= {"GetModelInfo": info, "CallRoute": call_route}
    server.grpc.add_service(
        render_pb2.DESCRIPTOR.services_by_name["RenderService"],
        {name: server.grpc.unary(name, handle) for name, handle in methods.items()},
    )
    add_sidecar_routes(server.http, route, SIDECAR_ROUTES)
    server.http.add_route("GET", "/v1/models", models)
    await server.run(front)


def _named(name: str, served: list[ModelInfo]) -> ModelInfo:
    for model in served:
        if not name or name in (*model.served_names, *model.loras):
            return model
    raise RequestError(f"The model `{name}` does not exist.", "model", Reason.MODEL_NOT_FOUND)


def _render_fingerprint(query: bytes, served: list[ModelInfo]) -> bytes:
    try:
        name = msgspec.json.decode(query, type=_ModelQuery).model
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body must be an object with a model's name: {error}") from None
    if not name and len(served) > 1:
        raise RequestError("There are several models. Name one, as in ?model=NAME.", "model")
    model = _named(name or "", served)
    if model.render_fingerprint is None:
        message = f"vLLM {model.vllm_version} gives no render fingerprint for this model."
        raise RequestError(message, None, Reason.ROUTE_NOT_FOUND)
    return write(model.render_fingerprint)


def _described(info: ModelInfo) -> render_pb2.GetModelInfoResponse:
    reply = model_info(info)
    for path in FAST_PATHS:
        reason = info.paths_off.get(path, "")
        reply.fast_paths.add(name=path, enabled=not reason, reason=reason)
    return reply
