"""The life of a gateway that has a stock engine, or no engine at all and only counts."""

import asyncio

from ...client import AsyncRenderClient
from ...core.routes import INPUT_TOKENS_PATH
from ...core.settings import GatewaySettings
from ...serving.calls import Call
from ...serving.json_routes import add_sidecar_routes
from ...serving.server import Server
from ..backends import Replicas, wait_until_healthy
from ..sidecar_routes import SidecarRoutes
from .client_body import ClientBody
from .comparison import Comparison
from .engine import Engine
from .proxy import Proxy
from .rule import Rule

_CHECK_EVERY_SECONDS = 2


class ForwardingGateway:
    """Is healthy while its engine is. It does without its sidecar."""

    def __init__(
        self,
        server: Server,
        sidecars: Replicas[AsyncRenderClient],
        engine: Engine,
        settings: GatewaySettings,
        key_for_clients: str | None,
    ) -> None:
        self._server, self._sidecars, self._engine = server, sidecars, engine
        self._comparison = Comparison(engine, sidecars, settings.probe_every)
        self.rule = Rule(
            sidecars, self._comparison, settings.sidecar_timeout, server.onward_headers
        )
        self._sidecar_routes = SidecarRoutes(server, sidecars, settings)
        add_sidecar_routes(server.http, self._count, [INPUT_TOKENS_PATH])  # Engines lack it.
        Proxy(server, engine, self.rule, key_for_clients)

    async def start(self) -> None:
        await wait_until_healthy(self._server, self._engine)
        if await self._sidecars.is_healthy():
            await self._comparison.begin_if_due()

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_EVERY_SECONDS)
            healthy = await asyncio.gather(self._engine.is_healthy(), self._sidecars.is_healthy())
            self._server.set_healthy(healthy[0])
            if all(healthy):
                self._comparison.begin_if_due()
            else:
                self._comparison.forget()

    async def stop(self) -> None:
        self._comparison.forget()
        await self._sidecars.close()
        await self._engine.close()

    async def _count(self, path: str, call: Call, body: bytes) -> bytes:
        return await self._sidecar_routes.pass_on(path, call, ClientBody(body).without_ids)


class CountingGateway:
    """For `--ext-proc` alone. Over HTTP it has only the sidecar's routes."""

    def __init__(
        self, server: Server, sidecars: Replicas[AsyncRenderClient], settings: GatewaySettings
    ) -> None:
        self._server, self._sidecars = server, sidecars
        self.rule = Rule(sidecars, None, settings.sidecar_timeout, server.onward_headers)
        SidecarRoutes(server, sidecars, settings).serve_all()

    async def start(self) -> None:
        await wait_until_healthy(self._server, self._sidecars)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_EVERY_SECONDS)
            self._server.set_healthy(await self._sidecars.is_healthy())

    async def stop(self) -> None:
        await self._sidecars.close()
