"""Remembers what vLLM makes of a request's settings, by the bytes of all but its messages."""

from collections.abc import Callable, Hashable
from typing import Any

from cachetools import LRUCache
from vllm.entrypoints.scale_out.render.serving import ServingRender

from .....core.json_text import read_object
from .....core.limits import check_counts
from .....core.requests import Json, Payload, RenderRequest, TypedChat
from .....core.settings import RenderSettings
from .....core.weigh import weigh
from ....upstream.calls.validated_settings import Settled, Settler, with_stand_in
from ....upstream.conversations.messages import Message
from ....upstream.stock.endless import without_context_limit
from ...counting import bound_of_the_count
from ...parsed import Parsed
from ...run import Run
from .known_tools import STAND_IN_TOOLS, KnownTools, may_be_shared
from .split import Split

_ENTRY_BYTES = 16_000  # vLLM's request model has a hundred fields, and its reply is kept too.
_REASONING_PARSER_BYTES = 40_000
_MOST_GROWTH_WHEN_PARSED = 30
_COPIES_OF_TOOLS = 3
"""vLLM's objects, a dump for the template and one for the reply."""
_Entry = tuple[tuple[Settled, Payload], int]


class KnownSettings:
    def __init__(self, stock: ServingRender, settings: RenderSettings) -> None:
        self._settler, self._limits = Settler(stock), settings.limits
        self._settler_of_counts = Settler(without_context_limit(stock))
        parser = stock.online_renderer.parser
        keeps_a_parser = bool(parser and parser.reasoning_parser_cls)
        self._entry_bytes = _ENTRY_BYTES + _REASONING_PARSER_BYTES * keeps_a_parser
        size = settings.cache_bytes("settings")
        self._known = LRUCache[Hashable, _Entry](size * 3 // 4, lambda entry: entry[1])
        self._tools = KnownTools(size // 4)

    def find(self, key: Hashable, run: Run) -> tuple[Settled, Payload] | None:
        entry = self._known.get(key)
        run.report.caches.append(("settings", 1, 0) if entry else ("settings", 0, 1))
        return entry[0] if entry else None

    def forget(self) -> None:
        self._known.clear()

    async def learn(
        self,
        key: Hashable,
        request: RenderRequest,
        split: Split,
        last: Message,
        validate: Callable[[Json], Parsed],
        run: Run,
    ) -> tuple[Settled, Payload]:
        parsed, tools_weight = self._validate(request, split, validate, run)
        settler = self._settler if bound_of_the_count() is None else self._settler_of_counts
        if request.only_tokens:
            settled = await settler.settle_tokens(parsed.body)
        else:
            settled = await settler.settle(request.api, parsed.body, last)
        settings_weight = _MOST_GROWTH_WHEN_PARSED * len(split.settings)
        size = self._entry_bytes + len(split.tools) + tools_weight + settings_weight
        settled.weight = tools_weight // _COPIES_OF_TOOLS + settings_weight
        if settled.reusable and size <= self._known.maxsize:
            self._known[key] = (settled, parsed.payload), size
        return settled, parsed.payload

    def _validate(
        self, request: RenderRequest, split: Split, validate: Callable[[Json], Parsed], run: Run
    ) -> tuple[Parsed, int]:
        """The request with a stand-in for its conversation, and the weight of its tools."""
        if isinstance(request.body, TypedChat):
            body = with_stand_in(request.api, request.body.settings())
            return validate(body), _weight_of_tools(body.get("tools"))
        body = with_stand_in(request.api, read_object(split.settings, "body", self._limits))
        if not split.tools:
            return validate(body), 0
        shareable = request.form == "chat" and may_be_shared(split.tools, body)
        if shareable:
            known = self._tools.find(split.salt, split.tools)
            run.report.caches.append(("tools", int(bool(known)), int(not known)))
            if known:
                parsed = validate(body | {"tools": STAND_IN_TOOLS})
                parsed.body.tools = list(known.tools)
                return parsed, known.weight
        body |= read_object(b'{"tools":%s}' % split.tools, "body", self._limits)
        parsed, weight = validate(check_counts(body, self._limits)), _weight_of_tools(body["tools"])
        if shareable and parsed.body.tools:
            self._tools.remember(split.salt, split.tools, parsed.body.tools, weight)
        return parsed, weight


def _weight_of_tools(tools: Any) -> int:
    return _COPIES_OF_TOOLS * weigh(tools) if tools else 0
