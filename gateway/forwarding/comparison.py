"""Keeps comparing the engine with the sidecar, and says for which requests IDs may be sent.

An engine takes IDs on trust. So a sidecar with another template would change every prompt, and
nothing would show it.
"""

import asyncio
import logging
from time import time
from typing import NamedTuple, get_args

import aiohttp
import msgspec

from tokenside.v1.prompt_pb2 import RenderedPrompt

from ...client import AsyncRenderClient
from ...core.engine_match import Card, Cards
from ...core.errors import RequestError, shorten
from ...core.faults import log_fault
from ...core.requests import Api
from ...core.routes import PATH_OF_API
from ...serving.engine_drift import Aspect, EngineDrift
from ..backends import Replicas
from .engine import Engine
from .trial import CannotTell, Trial

log = logging.getLogger(__name__)

_MOST_SECONDS_FOR_PROBES = 60
_RETRY_SECONDS = 10
_QUARTER_HOUR = 900  # In every time zone, midnight comes at the end of one.
_CLOCK_SKEW_SECONDS = 5


class _Verdict(NamedTuple):
    trial: Trial
    valid_until: float


class Comparison:
    def __init__(self, engine: Engine, sidecars: Replicas[AsyncRenderClient], every: float) -> None:
        """`every` is in seconds."""
        self._engine, self._sidecars, self._every = engine, sidecars, every
        self._drift = EngineDrift(engine.address)
        self._by_name: dict[str, _Verdict] = {}
        self._began_at = self._due_at = 0.0
        self._round: asyncio.Task[None] | None = None
        self._last_logged: set[str] = set()

    def objection(self, api: Api, prompt: RenderedPrompt) -> str | None:
        """Why this prompt's IDs must not be sent, if there is a reason."""
        if (verdict := self._by_name.get(prompt.model)) is None:
            return "unverified"
        if verdict.trial.differences:
            return "differs"
        if time() >= verdict.valid_until or prompt.fingerprint != verdict.trial.model.fingerprint:
            return "unverified"
        return None if api in verdict.trial.apis_that_take_ids else "not_taken"

    def begin_if_due(self) -> asyncio.Task[None]:
        """Gives the latest round of probes."""
        if not self._round or (self._round.done() and not self._began_at <= time() < self._due_at):
            self._round = asyncio.create_task(self._compare())
        return self._round

    def forget(self) -> None:
        """Call when the engine or the sidecar is down: another one may take its place."""
        if self._round:
            self._round.cancel()
        self._round, self._by_name = None, {}

    async def _compare(self) -> None:
        self._began_at = began_at = time()
        try:
            async with asyncio.timeout(_MOST_SECONDS_FOR_PROBES):
                trials = await self._trials()
        except Exception as error:
            self._due_at, self._by_name = time() + min(self._every, _RETRY_SECONDS), {}
            self._log({f"cannot be compared with the sidecar, so it gets no IDs: {_why(error)}"})
            return
        self._due_at, self._by_name = began_at + self._every, {}
        for trial, names in trials.items():
            valid_until = self._due_at + _MOST_SECONDS_FOR_PROBES
            if trial.model.reads_clock:
                midnight = next_possible_midnight(began_at)
                valid_until = min(valid_until, midnight - _CLOCK_SKEW_SECONDS)
                self._due_at = min(self._due_at, midnight + _CLOCK_SKEW_SECONDS)
            self._by_name |= dict.fromkeys(names, _Verdict(trial, valid_until))
        self._report(list(trials))

    async def _trials(self) -> dict[Trial, set[str]]:
        """One for each model that both serve, with the names by which requests ask for it."""
        info = await self._sidecars.call({}, AsyncRenderClient.model_info)
        cards, trials = await self._cards(), {}
        for model in info.models or [info]:
            if card := next((one for one in cards if one.id in model.served_names), None):
                await (trial := Trial(self._engine, self._sidecars, model, card)).run()
                known = {"", *model.served_names, *(adapter.name for adapter in model.loras)}
                trials[trial] = _names_of(card, cards) & known
        if not trials:
            names = shorten(", ".join(card.id for card in cards), 200)
            raise CannotTell(f"it serves {names}. Give the sidecar its --served-model-name")
        return trials

    async def _cards(self) -> list[Card]:
        status, reply = await self._engine.ask("/v1/models")
        if status in (401, 403):
            raise CannotTell("it refuses the gateway's key. Set --backend-api-key")
        try:
            return msgspec.convert(reply, Cards).data
        except msgspec.ValidationError:
            raise CannotTell(f"/v1/models answers {status}. Is it a vLLM server?") from None

    def _report(self, trials: list[Trial]) -> None:
        for aspect in get_args(Aspect):
            differing = [one for one in trials if aspect in one.differences]
            findings = {f"for {one.card.id}, {one.differences[aspect]}" for one in differing}
            self._drift.report(aspect, findings)
        self._log(set(map(_outcome_of, trials)))

    def _log(self, news: set[str]) -> None:
        for text in sorted(news - self._last_logged):
            level = logging.WARNING if "no IDs" in text else logging.INFO
            log.log(level, "The engine at %s %s", self._engine.address, text)
        self._last_logged = news


def next_possible_midnight(now: float) -> float:
    """The first that may not yet have come on both machines. Their time zones are unknown."""
    return ((now - _CLOCK_SKEW_SECONDS) // _QUARTER_HOUR + 1) * _QUARTER_HOUR


def _names_of(base: Card, cards: list[Card]) -> set[str]:
    """The model's names and its adapters'. If there is no other, a request need name none."""
    own = {card.id for card in cards if card.parent is None and card.root == base.root}
    names = own | {card.id for card in cards if card.parent in own}
    return names | {""} if all(card.id in names for card in cards) else names


def _outcome_of(trial: Trial) -> str:
    name, taking = trial.card.id, trial.apis_that_take_ids
    if trial.differences:
        return f"gets no IDs for {name} while it differs from the sidecar"
    if "chat" not in taking:
        return f"takes no IDs for chats on {name}. Start it with --enable-prompt-token-ids"
    paths = ", ".join(path for api, path in PATH_OF_API.items() if api in taking)
    return f"renders {name} as the sidecar does, and gets IDs on {paths}"


def _why(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"the probes took over {_MOST_SECONDS_FOR_PROBES} s"
    if not isinstance(error, CannotTell | RequestError | aiohttp.ClientError | OSError):
        log_fault("A comparison failed", error, "")
    return str(error)
