"""One URL of `--lora-from`. Its host may stand for several engines, as in a headless Service."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import TypeVar

import aiohttp
import msgspec

from ...core.engine_match import Card, Cards, RenderFingerprint, Version, engine_url
from ...core.routes import FINGERPRINT_PATH
from ...serving.engine_drift import EngineDrift
from . import metrics

log = logging.getLogger(__name__)
T = TypeVar("T")

TIMEOUT_SECONDS = 3
_IDENTIFY_EVERY_SECONDS = 30
Resolve = Callable[[str], Awaitable[list[str]]]


class Engine(msgspec.Struct):
    """What an engine last said of itself. None stands for a route that it did not answer."""

    cards: list[Card] = []
    version: str | None = None
    fingerprint: RenderFingerprint | None = None
    identified_at: float = -inf


async def addresses_of(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return sorted({str(address[0]) for *_, address in found})


class EngineSource:
    def __init__(self, text: str, resolve: Resolve) -> None:
        self._url = engine_url(text, "--lora-from")
        self._resolve, self._is_up = resolve, True
        self.name = str(self._url.with_user(None) / "v1/models")
        self.drift = EngineDrift(str(self._url.with_user(None)))
        self.engines: dict[str, Engine] = {}
        """By their addresses."""

    async def refresh(self, session: aiohttp.ClientSession) -> None:
        """An engine keeps its last list until its address is gone, and another one answers."""
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                addresses = await self._resolve(self._url.raw_host or "")
        except OSError as error:
            return self._failed(error)
        engines = {address: self.engines.get(address) or Engine() for address in addresses}
        asked = (self._update(session, address, engine) for address, engine in engines.items())
        errors = await asyncio.gather(*asked, return_exceptions=True)
        if all(errors):
            return self._failed(errors[0])
        self.engines, self._is_up = engines, True
        metrics.LORA_SOURCE_UP.labels(self.name).set(1)

    async def _update(self, session: aiohttp.ClientSession, address: str, engine: Engine) -> None:
        async def get(path: str, kind: type[T]) -> T:
            url = self._url
            async with session.get(
                url.with_host(address) / path.lstrip("/"),
                headers={"Host": url.host_port_subcomponent or ""},
                server_hostname=url.raw_host if url.scheme == "https" else None,
                raise_for_status=True,
            ) as reply:
                return msgspec.json.decode(await reply.read(), type=kind)

        try:
            engine.cards = (await get("/v1/models", Cards)).data
        except Exception:
            engine.identified_at, engine.fingerprint = -inf, None  # Another may take its place.
            raise
        if monotonic() < engine.identified_at + _IDENTIFY_EVERY_SECONDS:
            return
        engine.identified_at = monotonic()
        # A proxy may keep either route to itself. The second needs 0.36 and --enable-scale-out.
        with suppress(aiohttp.ClientError, OSError, ValueError):
            engine.version = (await get("/version", Version)).version
        with suppress(aiohttp.ClientError, OSError, ValueError):
            engine.fingerprint = await get(FINGERPRINT_PATH, RenderFingerprint)

    def _failed(self, error: object) -> None:
        if self._is_up:
            log.warning("No list of adapters from %s: %s", self.name, str(error) or "it timed out")
        self._is_up = False
        metrics.LORA_SOURCE_UP.labels(self.name).set(0)
