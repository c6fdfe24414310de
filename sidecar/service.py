"""The render service's gRPC methods and HTTP routes."""

from dataclasses import asdict
from functools import partial
from importlib.metadata import version

from aiohttp import web

from tokenside.v1 import prompt_pb2, render_pb2

from ..core.json_text import write
from ..core.results import FAST_PATHS, ModelInfo
from ..core.settings import QueueSettings, RenderSettings, ServerSettings
from ..serving.calls import Call
from ..serving.grpc_server import Unary
from ..serving.model_list import model_list
from ..serving.server import Server
from .frames import Kind
from .front import Front

_METHODS = {
    "RenderChat": Kind.GRPC_CHAT,
    "RenderCompletion": Kind.GRPC_COMPLETION,
    "Tokenize": Kind.GRPC_TOKENIZE,
    "Detokenize": Kind.GRPC_DETOKENIZE,
}
_ROUTES = {
    "/v1/chat/completions/render": Kind.HTTP_CHAT,
    "/v1/completions/render": Kind.HTTP_COMPLETION,
}
_VERSION = version("tokenside")


async def serve(listeners: ServerSettings, settings: RenderSettings, queue: QueueSettings) -> None:
    server = Server("tokenside-render", listeners)
    front = Front(settings, queue)

    async def model_info(_call: Call, _request: bytes) -> bytes:
        return _model_info(front.info).SerializeToString()

    async def models(_call: Call, _request: web.Request) -> web.Response:
        return web.Response(
            body=write(model_list(_model_info(front.info))), content_type="application/json"
        )

    async def render(kind: Kind, call: Call, request: web.Request) -> web.Response:
        reply = await front.answer(kind, call, await server.http.read_json(request))
        return web.Response(body=reply, content_type="application/json")

    methods: dict[str, Unary] = {
        name: partial(front.answer, kind) for name, kind in _METHODS.items()
    }
    methods["GetModelInfo"] = model_info
    server.grpc.add_service(
        render_pb2.DESCRIPTOR.services_by_name["RenderService"],
        {name: server.grpc.unary(name, handle) for name, handle in methods.items()},
    )
    for path, kind in _ROUTES.items():
        server.http.add_route("POST", path, partial(render, kind))
    server.http.add_route("GET", "/v1/models", models)
    await server.run(front)


def _model_info(info: ModelInfo) -> render_pb2.GetModelInfoResponse:
    return render_pb2.GetModelInfoResponse(
        model=info.model,
        served_names=info.served_names,
        loras=[render_pb2.Lora(name=name, path=path) for name, path in info.loras.items()],
        max_model_len=info.max_model_len,
        modalities=info.modalities,
        vllm_version=info.vllm_version,
        tokenside_version=_VERSION,
        fast_paths=[
            render_pb2.FastPath(
                name=path, enabled=path not in info.paths_off, reason=info.paths_off.get(path, "")
            )
            for path in FAST_PATHS
        ],
        fingerprint=prompt_pb2.Fingerprint(**asdict(info.fingerprint)),
    )
