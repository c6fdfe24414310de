"""Reads a request as known messages, new messages and settings. Only what is new is validated."""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from functools import partial
from operator import attrgetter
from typing import Any

import msgspec
from pydantic import ValidationError
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.exceptions import VLLMClientError

from .....core.errors import Reason, RequestError
from .....core.fast_paths import StepAside
from .....core.json_text import read_body, read_list
from .....core.limits import (
    arguments_in,
    check_arguments,
    check_message_count,
    check_part_count,
    parts_in,
)
from .....core.requests import Api, Json, RenderRequest, TypedChat
from .....core.settings import RenderSettings
from ....media.urls import needs_fetching, tokenizer_reads_urls
from ....upstream.forms import Form, Message, forms_for
from ...memory.plain_data import exact_bytes
from ...memory.trails import NO_TRAIL, Trail, Trails
from ...parsed import Parsed
from ...run import Run
from .convert import Converter
from .inline_images import read_with_attachments
from .known_items import Item, KnownItems, Match
from .known_settings import KnownSettings
from .split import JsonSplitter, Split

_ITEM_BYTES = 450  # An item's own objects, and its places in the stages' lists.
_SMALL_BYTES = 2048
_NO_ATTACHMENTS: dict[str, bytes] = {}
_is_plain, _may_wait = attrgetter("is_plain"), attrgetter("may_wait")
_message_of, _parts_of = attrgetter("message"), attrgetter("parts")
_attachments_of = attrgetter("attachments")
Validate = Callable[[RenderRequest, Json], Parsed]


class _Conversation(msgspec.Struct):
    split: Split
    settings_key: Hashable
    messages: list[Message]
    parts: int
    may_wait: bool
    trail: Trail


class HistoryReader:
    def __init__(self, stock: ServingRender, settings: RenderSettings, trails: Trails) -> None:
        self._limits, self._forms = settings.limits, forms_for(stock)
        renderer = stock.online_renderer.renderer
        self._tokenizer_reads_urls = tokenizer_reads_urls(renderer)
        takes_images = bool(renderer.mm_processor) and not self._tokenizer_reads_urls
        self._splitters = {
            api: JsonSplitter(form.list_key, form.system_key, self._limits, takes_images)
            for api, form in self._forms.items()
        }
        self._items, self._converter = KnownItems(trails), Converter(self._limits)
        self._settings = KnownSettings(stock, settings)

    async def read(self, request: RenderRequest, validate: Validate, run: Run) -> Parsed | None:
        """None for a completion."""
        if request.api == "completion":
            return None
        try:
            read = self._read_small(request, run) or self._read_resuming(request, run)
        except (RequestError, ValidationError, VLLMClientError) as error:
            if _is_about_the_message_count(error):
                raise
            raise StepAside("invalid") from None  # This error might count only the new messages.
        if not (read and read.messages):
            raise StepAside("invalid")
        if self._tokenizer_reads_urls and (read.may_wait or request.attachments):
            raise StepAside("download")
        split = read.split
        key = request.api, request.model, request.payload, read.settings_key, split.tools
        with read.trail:
            settled, payload = self._settings.find(key, run) or await self._settings.learn(
                key, request, split, read.messages[-1], partial(validate, request), run
            )
            check_part_count(read.parts + settled.tool_count, self._limits)
        read.trail.keep(self, None, settled.weight)  # The later stages keep its spec.
        messages = settled.opening + read.messages
        return Parsed(settled.body, payload, read.may_wait, read.trail, messages, settled)

    def forget_settings(self) -> None:
        self._settings.forget()

    def _read_small(self, request: RenderRequest, run: Run) -> _Conversation | None:
        """A short chat with no tools costs less to render than to remember."""
        text = request.body
        if not (type(text) is bytes and len(text) < _SMALL_BYTES and request.api == "chat"):
            return None
        body = read_body(text, self._limits)
        sent = body.pop("messages", None)
        if type(sent) is not list or body.get("tools"):
            return None
        messages = self._forms["chat"].validate(sent)
        may_wait = not all(map(_is_plain, messages)) and needs_fetching({"input": sent}, run.media)
        split = Split(text, 0, [], settings=text)
        return _Conversation(split, ("small", exact_bytes(body)), messages, 0, may_wait, NO_TRAIL)

    def _read_resuming(self, request: RenderRequest, run: Run) -> _Conversation | None:
        if not (match := self._match(request)):
            return None
        form, split, is_json = self._forms[request.api], match.split, type(request.body) is bytes
        check_message_count(len(match.skipped) + len(match.found), self._limits)
        items = self._all_items(match, request, form, run)
        may_wait = any(map(_may_wait, items))
        for item in filter(_attachments_of, items):
            request.attachments.update(item.attachments)
        form.check_last(items[-1].message)
        trail = self._items.begin_trail(match, items)
        with trail:
            given = list(map(_message_of, items))
            messages = self._converter.as_chat(form, given, split.system, trail)
        parts = sum(map(_parts_of, items))
        return _Conversation(split, (is_json, split.settings), messages, parts, may_wait, trail)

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

    def _all_items(self, match: Match, request: RenderRequest, form: Form, run: Run) -> list[Item]:
        found: list[Any] = match.found
        new = [index for index, item in enumerate(found) if item is None]
        run.report.caches.append(("messages", len(match.skipped) + len(found) - len(new), len(new)))
        for index, item in zip(new, self._learn(match, new, request, form, run), strict=True):
            found[index] = item
        return match.skipped + found

    def _learn(
        self, match: Match, indexes: list[int], request: RenderRequest, form: Form, run: Run
    ) -> list[Item]:
        if isinstance(request.body, TypedChat):
            decoded = list(map(request.body.message, indexes))
        else:
            decoded = self._decode(request.api, match.split, indexes)
        values, attachments = [one[0] for one in decoded], [one[1] for one in decoded]
        parts = list(map(parts_in, values))
        check_part_count(sum(parts), self._limits)
        if len(match.split.text) > self._limits.max_json_values:
            check_arguments(arguments_in({"input": values}), self._limits)
        items = []
        for index, value, message, part_count, files in zip(
            indexes, values, form.validate(values), parts, attachments, strict=True
        ):
            weight, may_wait = message.weight + _ITEM_BYTES, False
            if not message.is_plain:
                request.attachments.update(files)
                weight += sum(map(len, files.values()))
                may_wait = needs_fetching({"input": [value]}, run.media)
            items.append(Item(match.keys[index], message, weight, part_count, may_wait, files))
        return items

    def _decode(
        self, api: Api, split: Split, indexes: list[int]
    ) -> list[tuple[Json, dict[str, bytes]]]:
        """Each of these messages, with the files of its attachments."""
        with_files: dict[int, tuple[Json, dict[str, bytes]]] = {}
        for index in indexes if split.stretches else ():
            span = split.spans[index]
            own = split.stretches[slice(*[bisect_left(split.stretches, (at, 0)) for at in span])]
            if own and (read := read_with_attachments(api, split.text, span, own, self._limits)):
                with_files[index] = read
        text = memoryview(split.text)
        others = [text[slice(*split.spans[index])] for index in indexes if index not in with_files]
        values = iter(read_list(others, self._limits))
        return [with_files.get(index) or (next(values), _NO_ATTACHMENTS) for index in indexes]


def _is_about_the_message_count(error: Exception) -> bool:
    if not isinstance(error, RequestError):
        return False
    return (error.reason, error.field) == (Reason.LIMIT_EXCEEDED, "messages")
