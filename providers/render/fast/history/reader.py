"""Reads a request as known messages, new messages and settings. Only what is new is validated."""

from collections.abc import Callable
from functools import partial

from pydantic import ValidationError
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.exceptions import VLLMClientError

from .....core.errors import RequestError
from .....core.fast_paths import StepAside
from .....core.json_text import check_message_count, check_part_count, parts_in, read_object
from .....core.requests import Json, RenderRequest, TypedChat
from .....core.settings import RenderSettings
from ....media.urls import needs_fetching, tokenizer_reads_urls
from ....upstream.forms import Form, forms_for
from ...memory.trails import Trails
from ...parsed import Parsed
from ...run import Run
from .convert import Converter
from .known_items import Item, KnownItems, Match
from .known_settings import KnownSettings
from .split import JsonSplitter, Split

_ITEM_BYTES = 700  # An item's own objects, and its places in the stages' lists.
Validate = Callable[[RenderRequest, Json], Parsed]


class HistoryReader:
    def __init__(self, stock: ServingRender, settings: RenderSettings, trails: Trails) -> None:
        self._limits, self._forms = settings.limits, forms_for(stock)
        self._splitters = {
            api: JsonSplitter(form.list_key, form.system_key, self._limits)
            for api, form in self._forms.items()
        }
        self._tokenizer_reads_urls = tokenizer_reads_urls(stock.online_renderer.renderer)
        self._items, self._converter = KnownItems(trails), Converter(self._limits)
        self._settings = KnownSettings(stock, settings)

    async def read(self, request: RenderRequest, validate: Validate, run: Run) -> Parsed | None:
        """None if the body has no messages, or if its fault must be found in the whole of it."""
        if request.api == "completion" or not (match := self._match(request)):
            return None
        form = self._forms[request.api]
        check_message_count(len(match.skipped) + len(match.found), self._limits)
        if not (items := self._all_items(match, request, form, run)):
            return None
        may_wait = any([item.may_wait for item in items])  # noqa: C419
        if not isinstance(request.body, bytes):
            for item in items:
                request.attachments.update(item.attachments)
        if self._tokenizer_reads_urls and (may_wait or request.attachments):
            raise StepAside("download")
        form.check_last(items[-1].message)
        trail = self._items.begin_trail(match, items)
        sent = [item.message for item in items]
        try:
            messages = self._converter.as_chat(form, sent, match.split.system, trail)
        except (RequestError, ValidationError, VLLMClientError):
            return None
        if not messages:
            return None
        own = partial(validate, request)
        settled, payload = await self._settings.settle(request, match.split, messages, own, run)
        check_part_count(sum([item.parts for item in items]) + settled.tool_count, self._limits)
        return Parsed(settled.body, payload, may_wait, trail, settled.opening + messages, settled)

    def _match(self, request: RenderRequest) -> Match | None:
        if isinstance(request.body, bytes):
            return self._items.match_json(request.api, request.body, self._splitters[request.api])
        assert isinstance(request.body, TypedChat)
        pieces, spans, end = request.body.message_bytes(), [], 0
        if not pieces:
            return None
        for piece in pieces:
            spans.append((end, end := end + len(piece)))
        settings, salt = request.body.settings_bytes(), request.body.salt()
        return self._items.match("typed", Split(b"".join(pieces), 0, spans, settings, salt=salt))

    def _all_items(
        self, match: Match, request: RenderRequest, form: Form, run: Run
    ) -> list[Item] | None:
        new = [index for index, item in enumerate(match.found) if item is None]
        run.report.caches.append(
            ("messages", len(match.skipped) + len(match.found) - len(new), len(new))
        )
        try:
            learnt = iter(self._learn(match, new, request, form, run) if new else ())
        except (RequestError, ValidationError, VLLMClientError):
            return None  # This error would count only the new messages.
        return match.skipped + [item or next(learnt) for item in match.found]

    def _learn(
        self, match: Match, indexes: list[int], request: RenderRequest, form: Form, run: Run
    ) -> list[Item]:
        if isinstance(request.body, TypedChat):
            decoded = list(map(request.body.message, indexes))
        else:
            text, spans = memoryview(match.split.text), match.split.spans
            listed = b",".join([text[slice(*spans[index])] for index in indexes])
            values = read_object(b'{"a":[%s]}' % listed, "body", self._limits)["a"]
            decoded = [(value, {}) for value in values]
        parts = [parts_in(value) for value, _ in decoded]
        check_part_count(sum(parts), self._limits)
        for _, attachments in decoded:
            request.attachments.update(attachments)
        waits = [needs_fetching({"messages": [value]}, run.media) for value, _ in decoded]
        messages = form.validate([value for value, _ in decoded])
        return [
            Item(
                match.keys[index],
                message,
                message.weight + sum(map(len, attachments.values())) + _ITEM_BYTES,
                part_count,
                may_wait,
                attachments,
            )
            for index, message, part_count, may_wait, (_, attachments) in zip(
                indexes, messages, parts, waits, decoded, strict=True
            )
        ]
