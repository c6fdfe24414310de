"""One comparison of an engine with the sidecar, on one model."""

import asyncio
from typing import Any, TypeVar

import msgspec

from tokenside.v1.prompt_pb2 import RenderedPrompt
from tokenside.v1.render_pb2 import GetModelInfoResponse

from ...client import AsyncRenderClient
from ...core.engine_match import Card, RenderFingerprint, Version, differences, same_version
from ...core.errors import RequestError, shorten
from ...core.json_text import write
from ...core.requests import Api, Json
from ...core.routes import FINGERPRINT_PATH, PATH_OF_API
from ...serving.engine_drift import Aspect
from ..backends import Replicas, render
from .client_body import ClientBody
from .engine import Engine
from .probes import probes, prompt_in

T = TypeVar("T")
_NO_SUCH_ROUTE = (404, 405, 501)


class CannotTell(Exception):
    """The engine or the sidecar did not answer in a way that shows anything."""


class Trial:
    def __init__(
        self,
        engine: Engine,
        sidecars: Replicas[AsyncRenderClient],
        model: GetModelInfoResponse,
        card: Card,
    ) -> None:
        """`card` is the engine's for one of the names of the sidecar's `model`."""
        self._engine, self._sidecars, self.model, self.card = engine, sidecars, model, card
        self.differences: dict[Aspect, str] = {}
        self.apis_that_take_ids: set[Api] = set()
        self._agreed: dict[Api, tuple[bytes, RenderedPrompt]] = {}
        """For each API, a probe of which both made the same prompt."""

    async def run(self) -> None:
        await self._compare_descriptions()
        await _all([self._compare_prompts(*probe) for probe in probes(self.card.id)])
        if not (self._agreed or "tokens" in self.differences):
            raise CannotTell("it generates on no route. Is it a renderer, and not `vllm serve`?")
        if not self.differences:
            await _all(list(map(self._try_ids, self._agreed)))

    async def _compare_descriptions(self) -> None:
        """A router may keep the version to itself, and only some engines have a fingerprint."""
        ours, theirs = self.model.vllm_version, await self._read("/version", Version)
        if theirs and not same_version(ours, theirs.version):
            self.differences["version"] = f"it runs vLLM {theirs.version}, and the sidecar {ours}"
        if not self.card.max_model_len:
            raise CannotTell("its /v1/models has no max_model_len. A router must pass on vLLM's")
        if self.card.max_model_len != self.model.max_model_len:
            self.differences["context"] = (
                f"its context is {self.card.max_model_len}, and the sidecar's "
                f"{self.model.max_model_len}. Give both one --max-model-len"
            )
        fingerprint = await self._read(FINGERPRINT_PATH, RenderFingerprint)
        own = await self._own_fingerprint() if fingerprint else None
        if own and fingerprint and (names := ", ".join(differences(own, fingerprint))):
            self.differences["fingerprint"] = f"its render fingerprint differs in {names}"

    async def _compare_prompts(self, api: Api, probe: Json) -> None:
        path, body = PATH_OF_API[api], write(probe)
        ours = await self._render(api, body)
        status, reply = await self._engine.ask(path, body)
        if status in _NO_SUCH_ROUTE or (status != 200 and isinstance(ours, str)):
            return
        if status not in (200, 400, 422):
            raise CannotTell(f"it answers a probe on {path} with {status}")
        if isinstance(ours, str):
            what = f"only the sidecar refuses a probe on {path}: {ours}"
        elif status != 200:
            what = f"only the engine refuses a probe on {path}: {shorten(str(reply), 200)}"
        # The second render is for a prompt that holds the time, which may just have moved on.
        elif _is_prompt_of(api, reply, ours) or _is_prompt_of(
            api, reply, await self._render(api, body)
        ):
            self._agreed[api] = body, ours
            return
        else:
            what = f"a probe on {path} has other tokens. `tokenside verify` shows where"
        self.differences["tokens"] = min(what, self.differences.get("tokens", what))

    async def _try_ids(self, api: Api) -> None:
        """Sends a probe with one ID too few. The reply tells whether the engine took them."""
        body, prompt = self._agreed[api]
        shorter = RenderedPrompt(token_ids=prompt.token_ids[1:])
        with_ids = ClientBody(body).with_ids(api, [shorter])
        status, reply = await self._engine.ask(PATH_OF_API[api], with_ids)
        if status == 200 and _is_prompt_of(api, reply, shorter):
            self.apis_that_take_ids.add(api)

    async def _render(self, api: Api, body: bytes) -> RenderedPrompt | str:
        """A text is the message of a refusal."""
        try:
            (prompt,) = await self._sidecars.call({}, lambda client: render(client, api, body))
        except RequestError as error:
            if error.reason.code != "INVALID_ARGUMENT":
                raise
            return error.message
        if prompt.fingerprint != self.model.fingerprint:
            raise CannotTell("the sidecar's replicas differ among themselves")
        return prompt

    async def _own_fingerprint(self) -> RenderFingerprint | None:
        query = {"model": self.card.id}
        try:
            reply = await self._sidecars.call({}, lambda c: c.call_route(FINGERPRINT_PATH, query))
        except RequestError as error:
            if error.reason.code != "UNIMPLEMENTED":
                raise
            return None
        return msgspec.json.decode(reply, type=RenderFingerprint)

    async def _read(self, path: str, kind: type[T]) -> T | None:
        try:
            return msgspec.convert((await self._engine.ask(path))[1], kind)
        except msgspec.ValidationError:
            return None


def _is_prompt_of(api: Api, reply: Any, prompt: RenderedPrompt | str) -> bool:
    try:
        count, ids = prompt_in(api, reply)
    except (LookupError, TypeError, AttributeError):
        raise CannotTell(f"its reply on {PATH_OF_API[api]} is not vLLM's") from None
    ours = [] if isinstance(prompt, str) else prompt.token_ids[:]
    return count == len(ours) and ids in (None, ours)


async def _all(steps: list[Any]) -> None:
    """Runs them side by side. None is left running if one raises."""
    for error in filter(None, await asyncio.gather(*steps, return_exceptions=True)):
        raise error
