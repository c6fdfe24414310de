"""Follows the engines of `--lora-from`: their adapters, and whether they render as the sidecar."""

import asyncio
from collections.abc import Callable, Iterable

import aiohttp
import msgspec

from ...core.engine_match import Card, RenderFingerprint, differences
from ...core.requests import Adapter
from ...core.results import ModelInfo
from .engine_source import TIMEOUT_SECONDS, Engine, EngineSource, Resolve, addresses_of

_EVERY_SECONDS = 2


class Engines:
    def __init__(
        self,
        urls: Iterable[str],
        api_key: str | None,
        changed: Callable[[], None],
        resolve: Resolve = addresses_of,
    ) -> None:
        self._sources = [EngineSource(url, resolve) for url in urls]
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._changed = changed

    async def refresh(self) -> None:
        if not self._sources:
            return
        before, timeout = self._lists(), aiohttp.ClientTimeout(TIMEOUT_SECONDS)
        async with aiohttp.ClientSession(headers=self._headers, timeout=timeout) as session:
            await asyncio.gather(*(source.refresh(session) for source in self._sources))
        if self._lists() != before:
            self._changed()

    async def watch(self, models: Callable[[], list[ModelInfo]]) -> None:
        while self._sources:
            self.compare_with(models())
            await asyncio.sleep(_EVERY_SECONDS)
            await self.refresh()
        await asyncio.Event().wait()

    def compare_with(self, models: list[ModelInfo]) -> None:
        for source in self._sources if models else ():
            engines = source.engines.values()
            versions = [one.version for one in engines if one.version]
            source.drift.report_versions(models[0].vllm_version, versions)
            findings = [_fingerprint_finding(one, models) for one in engines]
            source.drift.report("fingerprint", set(filter(None, findings)))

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

    def _lists(self) -> list[tuple[str, list[Card]]]:
        return [(url.name, one.cards) for url in self._sources for one in url.engines.values()]


def _model_of(cards: list[Card], models: list[ModelInfo]) -> ModelInfo | None:
    names = {card.id for card in cards if card.parent is None}
    return next((model for model in models if names.intersection(model.served_names)), None)


def _fingerprint_finding(engine: Engine, models: list[ModelInfo]) -> str | None:
    model = _model_of(engine.cards, models)
    if not (engine.fingerprint and model and model.render_fingerprint):
        return None
    ours = msgspec.convert(model.render_fingerprint, RenderFingerprint)
    differing = ", ".join(differences(ours, engine.fingerprint))
    return (
        differing and f"its render fingerprint for {model.served_names[0]} differs in {differing}"
    )
