"""The one rule for a request on its way to a stock engine, over HTTP or through Envoy.

A client's own IDs are taken out, the sidecar renders the rest, and its IDs are put in if that
cannot change the answer. Whatever goes wrong with the sidecar, the request goes on without IDs.
"""

import asyncio
from collections.abc import Callable, Mapping
from typing import NamedTuple

from prometheus_client import Counter

from tokenside.v1.prompt_pb2 import RenderedPrompt

from ...client import AsyncRenderClient
from ...core.errors import Reason, RequestError
from ...core.requests import Api
from ...serving.calls import Call
from ..backends import Replicas, render
from .client_body import ClientBody
from .comparison import Comparison

COUNT_HEADER = "x-tokenside-prompt-tokens"
_FORWARDED = Counter(
    "tokenside_forwarded", "Requests sent on, with their IDs or why not", ["api", "result"]
)
_SIGNS_OF_LOAD = Reason.OVERLOADED, Reason.RENDER_TIMEOUT


class Forwarded(NamedTuple):
    body: bytes
    prompt_tokens: int | None = None
    """None if the sidecar has not rendered the request."""


class Rule:
    def __init__(
        self,
        sidecars: Replicas[AsyncRenderClient],
        comparison: Comparison | None,
        timeout: float,
        onward_headers: Callable[[Call], Mapping[str, str]],
    ) -> None:
        """With no `comparison` there is no engine to trust, so requests are only counted."""
        self._sidecars, self._comparison = sidecars, comparison
        self._timeout, self._onward_headers = timeout, onward_headers

    async def apply(self, call: Call, api: Api | None, sent: bytes) -> Forwarded:
        """`api` is None for a route that has no prompt to render."""
        body = ClientBody(sent)
        if api is None:
            return Forwarded(body.without_ids)
        forwarded = Forwarded(body.without_ids)
        if isinstance(prompts := await self._render(call, api, body), str):
            result = prompts
        else:
            count = call.facts["tokens"] = sum(prompt.token_count for prompt in prompts)
            result = self._objection(api, body, prompts) or "with_ids"
            new_body = body.with_ids(api, prompts) if result == "with_ids" else body.without_ids
            forwarded = Forwarded(new_body, count)
        call.facts["forwarded"] = result
        _FORWARDED.labels(api, result).inc()
        return forwarded

    async def _render(self, call: Call, api: Api, body: ClientBody) -> list[RenderedPrompt] | str:
        """The prompts, or why there are none."""
        if self._sidecars.problem:
            return "sidecar_down"
        only_counts = self._comparison is None
        try:
            async with asyncio.timeout(self._timeout):
                return await self._sidecars.call(
                    self._onward_headers(call),
                    lambda one: render(one, api, body.without_ids, omit_token_ids=only_counts),
                )
        except TimeoutError:
            return "sidecar_slow"
        except RequestError as error:
            if error.reason in _SIGNS_OF_LOAD:
                return "sidecar_slow"
            return "sidecar_down" if error.reason.code == "UNAVAILABLE" else "refused"

    def _objection(self, api: Api, body: ClientBody, prompts: list[RenderedPrompt]) -> str | None:
        """Why the IDs must not be sent, if there is a reason."""
        if self._comparison is None:
            return "only_counted"
        if any(prompt.features for prompt in prompts):
            return "media"
        return self._comparison.objection(api, prompts[0]) if body.may_take_ids(api) else "option"
