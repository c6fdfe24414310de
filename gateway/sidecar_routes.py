"""The HTTP routes that a gateway passes on to its sidecar."""

from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from ..client import AsyncRenderClient
from ..core.errors import Reason, RequestError
from ..core.routes import FINGERPRINT_PATH, SIDECAR_ROUTES
from ..core.settings import GatewaySettings
from ..serving.calls import Call
from ..serving.json_routes import add_sidecar_routes
from ..serving.model_list import models_response
from ..serving.server import Server
from .backends import Replicas


class _WithId(msgspec.Struct):
    request_id: Any = None


class SidecarRoutes:
    def __init__(
        self, server: Server, sidecars: Replicas[AsyncRenderClient], settings: GatewaySettings
    ) -> None:
        self._server, self._sidecars = server, sidecars
        self._has_scale_out = settings.enable_scale_out

    def serve_all(self) -> None:
        add_sidecar_routes(self._server.http, self.pass_on, SIDECAR_ROUTES)
        self._server.http.add_route("GET", "/v1/models", self._models)

    async def pass_on(self, path: str, call: Call, body: bytes) -> bytes:
        if path.endswith(("/render", "/derender", FINGERPRINT_PATH)) and not self._has_scale_out:
            message = "Scale-out endpoints are disabled. Start the gateway with --enable-scale-out."
            raise RequestError(
                message, None, Reason.ROUTE_NOT_FOUND, status=403, kind="PermissionDeniedError"
            )
        adopt_the_bodys_id(call, body)
        onward = self._server.onward_headers(call)
        return await self._sidecars.call(onward, lambda client: client.call_route(path, body))

    async def _models(self, call: Call, _request: web.Request) -> web.Response:
        onward = self._server.onward_headers(call)
        return models_response(await self._sidecars.call(onward, AsyncRenderClient.model_info))


def adopt_the_bodys_id(call: Call, body: bytes) -> None:
    if b'"request_id"' in body:
        with suppress(ValueError, RecursionError):  # The sidecar says what is wrong with it.
            call.adopt_id(msgspec.json.decode(body, type=_WithId).request_id)
