"""Remembers what vLLM makes of a request's settings, by the bytes of all but its messages.

A message that adds or removes tools counts as a setting.
"""

from collections.abc import Callable, Hashable

from cachetools import LRUCache
from vllm.entrypoints.scale_out.render.serving import ServingRender

from .....core.fast_paths import StepAside
from .....core.json_text import read_object, text_size
from .....core.limits import check_counts
from .....core.requests import Json, Payload, RenderRequest
from .....core.settings import RenderSettings
from .....core.weigh import weigh
from ....upstream.calls.validated_settings import (
    SettingsValidator,
    ValidatedSettings,
    with_placeholder_conversation,
)
from ....upstream.stock.endless import without_context_limit
from ...parsed import Parsed
from ...run import Run
from ...typed import TypedChat
from .known_items import Item
from .split import Split

_ENTRY_BYTES = 16_000  # vLLM's request model has a hundred fields, and its reply is kept too.
_REASONING_PARSER_BYTES = 40_000
_MOST_GROWTH_WHEN_PARSED = 30
_COPIES_OF_TOOLS = 3  # vLLM's objects, a dump for the template and one for the reply.
_Entry = tuple[ValidatedSettings, Payload, int]


class KnownSettings:
    def __init__(self, stock: ServingRender, settings: RenderSettings) -> None:
        self._validator, self._limits = SettingsValidator(stock), settings.limits
        self._validator_of_counts = SettingsValidator(without_context_limit(stock))
        parser = stock.online_renderer.parser
        keeps_a_parser = bool(parser and parser.reasoning_parser_cls)
        self._entry_bytes = _ENTRY_BYTES + _REASONING_PARSER_BYTES * keeps_a_parser
        self._known = LRUCache[Hashable, _Entry](settings.cache_bytes("settings"), lambda e: e[2])

    def forget(self) -> None:
        self._known.clear()

    async def of(
        self,
        request: RenderRequest,
        split: Split,
        items: list[Item],
        validate: Callable[[Json], Parsed],
        run: Run,
    ) -> tuple[ValidatedSettings, Payload]:
        is_count = run.count_limit is not None
        call = request.api, request.only_tokens, is_count, request.model, request.payload
        changes = [item for item in items if item.message.changes_tools]
        if any(item.inline_files for item in changes):
            raise StepAside("tool_changes")  # Its text no longer has the files.
        texts = [item.text for item in changes]
        key = call, isinstance(request.body, bytes), split.settings, split.tools, *texts
        entry = self._known.get(key)
        run.report.caches.append(("settings", 1, 0) if entry else ("settings", 0, 1))
        if entry:
            return entry[:2]
        changed = self._read_tool_changes(texts) if texts else []
        body = with_placeholder_conversation(request.api, self._read(request, split), changed)
        tools_weight = weigh(body.get("tools"), changed)
        parsed, validator = (
            validate(body),
            self._validator_of_counts if is_count else self._validator,
        )
        if request.only_tokens:
            validated = await validator.validate_for_tokens(parsed.body)
        else:
            validated = await validator.validate(request.api, parsed.body, items[-1].message)
        settings_weight = _MOST_GROWTH_WHEN_PARSED * len(split.settings)
        validated.weight = tools_weight + settings_weight
        size = self._entry_bytes + len(split.tools) + sum(map(len, texts))
        size += _COPIES_OF_TOOLS * tools_weight + settings_weight
        if validated.reusable and size <= self._known.maxsize:
            self._known[key] = validated, parsed.payload, size
        return validated, parsed.payload

    def _read_tool_changes(self, texts: list[bytes]) -> list[Json]:
        changes = read_object(b'{"input":[%s]}' % b",".join(texts), "body", self._limits)["input"]
        if text_size(changes) is None:  # vLLM refuses a reply that repeats half a surrogate pair.
            raise StepAside("request")
        return changes

    def _read(self, request: RenderRequest, split: Split) -> Json:
        if isinstance(request.body, TypedChat):
            return request.body.settings()
        body = read_object(split.settings, "body", self._limits)
        if split.tools:
            body |= read_object(b'{"tools":%s}' % split.tools, "body", self._limits)
        return check_counts(body, self._limits)
