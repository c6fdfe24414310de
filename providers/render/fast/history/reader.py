"""Reads a request as known messages, new messages and settings. Only what is new is validated."""

import json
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
from .....core.json_text import likely_salt, read_body, read_list
from .....core.limits import (
    arguments_in,
    check_arguments,
    check_message_count,
    check_part_count,
    parts_in,
)
from .....core.requests import Api, Json, RenderRequest, TypedChat
from .....core.settings import RenderSettings
from ....media.inline_files import InlineFile, JsonWithFiles
from ....media.urls import needs_fetching, tokenizer_reads_urls
from ....upstream.conversations.messages import Message, forms_for
from ...counting import bound_of_the_count
from ...memory.conversation_cache import NO_TRAIL, Trail, Trails
from ...memory.plain_data import exact_bytes
from ...parsed import Parsed
from ...run import Run
from .convert import Converter
from .inline_images import InlineImages, ShortBody, as_attachments
from .known_items import Item, KnownItems, Match
from .known_settings import KnownSettings
from .split import JsonSplitter, Split
from .worth_keeping import SMALL_BYTES, is_split_worth_keeping, is_worth_keeping

_ITEM_BYTES = 450  # An item's own objects, and its places in the stages' lists.
_NO_ATTACHMENTS: dict[str, bytes] = {}
_NOT_JSON = ShortBody(b"")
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


class _Decoded(msgspec.Struct):
    message: Json
    attachments: dict[str, bytes]
    inline_files: list[InlineFile] = []


class HistoryReader:
    def __init__(self, stock: ServingRender, settings: RenderSettings, trails: Trails) -> None:
        self._limits, self._forms = settings.limits, forms_for(stock)
        renderer = stock.online_renderer.renderer
        self._tokenizer_reads_urls = tokenizer_reads_urls(renderer)
        takes_images = bool(renderer.mm_processor) and not self._tokenizer_reads_urls
        self._images = InlineImages() if takes_images else None
        self._splitters = {
            name: JsonSplitter(form.list_key, form.system_key, self._limits)
            for name, form in self._forms.items()
        }
        self._items, self._converter = KnownItems(trails), Converter(self._limits)
        self._settings = KnownSettings(stock, settings)

    async def read(self, request: RenderRequest, validate: Validate, run: Run) -> Parsed | None:
        """None for a completion."""
        if request.api == "completion":
            return None
        try:
            body = self._short_body(request, run)
            read = self._read_once(request, body, run) or self._read_resuming(request, body, run)
        except (RequestError, ValidationError, VLLMClientError) as error:
            if _is_about_the_message_count(error):
                raise
            raise StepAside("invalid") from None  # This error might count only the new messages.
        if not (read and read.messages):
            raise StepAside("invalid")
        if self._tokenizer_reads_urls and (read.may_wait or request.attachments):
            raise StepAside("download")
        split = read.split
        route = request.api, request.only_tokens, bound_of_the_count() is None
        key = route, request.model, request.payload, read.settings_key, split.tools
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

    def _short_body(self, request: RenderRequest, run: Run) -> ShortBody:
        if self._images and isinstance(given := request.body, JsonWithFiles):
            body = self._images.take_out(given.pieces, likely_salt(given.without_files()))
            held = len(given.pieces) // 2
            run.report.caches.append(("bodies", held, len(body.places) - held))
            return body
        if not isinstance(text := request.whole_body(), bytes):
            return _NOT_JSON
        if self._images and len(text) > SMALL_BYTES:
            return self._images.take_out([text], likely_salt(text))
        return ShortBody(text)

    def _read_once(self, request: RenderRequest, body: ShortBody, run: Run) -> _Conversation | None:
        """For a chat with no tools of which only the settings are worth remembering."""
        text = body.text
        if not (text and request.api == "chat") or is_worth_keeping(body):
            return None
        settings = read_body(text, self._limits)
        sent = settings.pop("messages", None)
        if type(sent) is not list or settings.get("tools"):
            return None
        if body.files:
            if (attachments := as_attachments("chat", sent, body.files_in(text))) is None:
                return None
            request.attachments.update(attachments)
        messages = self._forms[request.form].validate(sent)
        may_wait = not all(map(_is_plain, messages)) and needs_fetching({"input": sent}, run.media)
        # Known settings are charged by the length of their JSON, so a document must not be in it.
        as_json = text if len(text) < SMALL_BYTES else json.dumps(settings).encode()
        key = "once", exact_bytes(settings)
        return _Conversation(Split(text, 0, [], as_json), key, messages, 0, may_wait, NO_TRAIL)

    def _read_resuming(
        self, request: RenderRequest, body: ShortBody, run: Run
    ) -> _Conversation | None:
        match = self._match(request, body)
        if match and any(map(body.files_in, _all_but_messages(match.split))):
            whole = request.whole_body()
            assert isinstance(whole, bytes)
            match = self._match(request, body := ShortBody(whole))
        if not match:
            return None
        form, split, is_json = self._forms[request.form], match.split, body is not _NOT_JSON
        check_message_count(len(match.skipped) + len(match.found), self._limits)
        items = self._all_items(match, request, body, run)
        may_wait = any(map(_may_wait, items))
        for item in filter(_attachments_of, items):
            request.attachments.update(item.attachments)
        form.check_last(items[-1].message)
        is_kept = match.skipped or body.files or is_split_worth_keeping(split)
        trail = self._items.begin_trail(match, items) if is_kept else NO_TRAIL
        with trail:
            given = list(map(_message_of, items))
            messages = self._converter.as_chat(form, given, split.system, trail)
        if trail.shelf and body.places:
            run.report.held_files, run.report.salt = body.places, split.salt
        parts = sum(map(_parts_of, items))
        return _Conversation(split, (is_json, split.settings), messages, parts, may_wait, trail)

    def _match(self, request: RenderRequest, body: ShortBody) -> Match | None:
        if not isinstance(request.body, TypedChat):
            return self._items.match_json(request.form, body.text, self._splitters[request.form])
        pieces, spans, end = request.body.message_bytes(), [], 0
        if not pieces:
            return None
        for piece in pieces:
            spans.append((end, end := end + len(piece)))
        settings, salt = request.body.settings_bytes(), request.body.salt()
        return self._items.match("typed", Split(b"".join(pieces), 0, spans, settings, salt=salt))

    def _all_items(
        self, match: Match, request: RenderRequest, body: ShortBody, run: Run
    ) -> list[Item]:
        found: list[Any] = match.found
        new = [index for index, item in enumerate(found) if item is None]
        run.report.caches.append(("messages", len(match.skipped) + len(found) - len(new), len(new)))
        for index, item in zip(new, self._learn(match, new, request, body, run), strict=True):
            found[index] = item
        return match.skipped + found

    def _learn(
        self, match: Match, indexes: list[int], request: RenderRequest, body: ShortBody, run: Run
    ) -> list[Item]:
        if isinstance(request.body, TypedChat):
            decoded = [_Decoded(*request.body.message(index)) for index in indexes]
        else:
            text, spans = memoryview(match.split.text), match.split.spans
            decoded = self._decode(request.api, body, [text[slice(*spans[at])] for at in indexes])
        values = [one.message for one in decoded]
        parts = list(map(parts_in, values))
        check_part_count(sum(parts), self._limits)
        if len(match.split.text) > self._limits.max_json_values:
            check_arguments(arguments_in({"input": values}), self._limits)
        items, messages = [], self._forms[request.form].validate(values)
        for index, one, message, part_count in zip(indexes, decoded, messages, parts, strict=True):
            key, attachments, files = match.keys[index], one.attachments, one.inline_files
            file_bytes = sum([len(file.data) for file in files]) if files else 0
            may_wait = False
            if not message.is_plain:
                request.attachments.update(attachments)
                may_wait = needs_fetching({"input": [one.message]}, run.media)
            weight = (
                message.weight + _ITEM_BYTES + (file_bytes or sum(map(len, attachments.values())))
            )
            size = key[0] + file_bytes
            items.append(Item(key, message, weight, part_count, may_wait, attachments, files, size))
        return items

    def _decode(self, api: Api, body: ShortBody, texts: list[memoryview]) -> list[_Decoded]:
        decoded = [_Decoded(one, _NO_ATTACHMENTS) for one in read_list(texts, self._limits)]
        for one, text in zip(decoded, texts, strict=True) if body.files else ():
            if files := body.files_in(text):
                one.inline_files = files
                if attachments := as_attachments(api, [one.message], files):
                    one.attachments = attachments
                else:
                    (one.message,) = read_list([body.as_sent(text)], self._limits)
        return decoded


def _all_but_messages(split: Split) -> tuple[bytes, ...]:
    return split.settings, split.tools, split.system


def _is_about_the_message_count(error: Exception) -> bool:
    if not isinstance(error, RequestError):
        return False
    return (error.reason, error.field) == (Reason.LIMIT_EXCEEDED, "messages")
