"""Follows the adapters that vLLM servers list at `/v1/models`."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Iterable

import aiohttp
import msgspec
from yarl import URL

from ...core.errors import FatalError
from ...core.requests import Adapter
from ...core.results import ModelInfo
from . import metrics

log = logging.getLogger(__name__)

_EVERY_SECONDS, _TIMEOUT_SECONDS = 2, 3
Resolve = Callable[[str], Awaitable[list[str]]]


class _Card(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None


class _List(msgspec.Struct):
    data: list[_Card]


async def _addresses_of(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return sorted({str(address[0]) for *_, address in found})


class _Source:
    """One URL. Its host may stand for several engines, as a headless Service's does."""

    def __init__(self, text: str, resolve: Resolve) -> None:
        base = (text if "://" in text else f"http://{text}").rstrip("/")
        try:
            self._url = URL(base.removesuffix("/models").removesuffix("/v1") + "/v1/models")
            if self._url.scheme not in ("http", "https") or not self._url.host:
                raise ValueError
        except ValueError:
            raise FatalError("--lora-from needs a URL such as http://engine:8000") from None
        self._resolve, self._is_up = resolve, True
        self.name = str(self._url.with_user(None))
        self.lists: dict[str, list[_Card]] = {}
        """Each engine's list of models, by its address."""

    async def refresh(self, session: aiohttp.ClientSession) -> None:
        """An engine keeps its last list until its address is gone, and another one answers."""
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                addresses = await self._resolve(self._url.raw_host or "")
        except OSError as error:
            return self._failed(error)
        asked = (self._ask(session, address) for address in addresses)
        replies = await asyncio.gather(*asked, return_exceptions=True)
        if not any(isinstance(reply, list) for reply in replies):
            return self._failed(replies[0])
        self.lists = {
            address: reply if isinstance(reply, list) else self.lists.get(address, [])
            for address, reply in zip(addresses, replies, strict=True)
        }
        self._is_up = True
        metrics.LORA_SOURCE_UP.labels(self.name).set(1)

    async def _ask(self, session: aiohttp.ClientSession, address: str) -> list[_Card]:
        url = self._url
        async with session.get(
            url.with_host(address),
            headers={"Host": url.host_port_subcomponent or ""},
            server_hostname=url.raw_host if url.scheme == "https" else None,
            raise_for_status=True,
        ) as reply:
            return msgspec.json.decode(await reply.read(), type=_List).data

    def _failed(self, error: object) -> None:
        if self._is_up:
            log.warning("No list of adapters from %s: %s", self.name, str(error) or "it timed out")
        self._is_up = False
        metrics.LORA_SOURCE_UP.labels(self.name).set(0)


class AdapterLists:
    def __init__(
        self,
        urls: Iterable[str],
        api_key: str | None,
        changed: Callable[[], None],
        resolve: Resolve = _addresses_of,
    ) -> None:
        self._sources = [_Source(url, resolve) for url in urls]
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._changed = changed

    async def refresh(self) -> None:
        if not self._sources:
            return
        before, timeout = self._lists(), aiohttp.ClientTimeout(_TIMEOUT_SECONDS)
        async with aiohttp.ClientSession(headers=self._headers, timeout=timeout) as session:
            await asyncio.gather(*(source.refresh(session) for source in self._sources))
        if self._lists() != before:
            self._changed()

    async def watch(self) -> None:
        while self._sources:
            await asyncio.sleep(_EVERY_SECONDS)
            await self.refresh()
        await asyncio.Event().wait()

    def by_model(self, models: list[ModelInfo]) -> dict[str, list[Adapter]]:
        """The adapters by each model's first served name. The first of each name counts."""
        served = {name for model in models for name in model.served_names}
        adapters: dict[str, dict[str, Adapter]] = {}
        for _, cards in self._lists():
            if model := _model_of(cards, models):
                own = adapters.setdefault(model.served_names[0], {})
                for card in cards:
                    if card.parent is not None and card.root and card.id not in served:
                        own.setdefault(card.id, Adapter(card.id, card.root))
        return {name: list(own.values()) for name, own in adapters.items()}

    def strangers(self, models: list[ModelInfo]) -> set[str]:
        """The URLs of engines whose model the sidecar does not serve."""
        return {name for name, cards in self._lists() if cards and not _model_of(cards, models)}

    def _lists(self) -> list[tuple[str, list[_Card]]]:
        return [(one.name, cards) for one in self._sources for cards in one.lists.values()]


def _model_of(cards: list[_Card], models: list[ModelInfo]) -> ModelInfo | None:
    names = {card.id for card in cards if card.parent is None}
    return next((model for model in models if names.intersection(model.served_names)), None)
