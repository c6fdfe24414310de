"""Reads a request as known messages, new messages and settings. Only what is new is validated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter

from msgspec import Raw
from pydantic import ValidationError
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.exceptions import VLLMClientError

from .....core.errors import Reason, RequestError
from .....core.fast_paths import StepAside
from .....core.json_text import read_object
from .....core.limits import arguments_in, check_arguments, check_part_count, parts_in
from .....core.requests import Api, Json, RenderRequest
from .....core.settings import RenderSettings
from ....media.urls import needs_fetching, tokenizer_reads_urls
from ....upstream.conversations.conversation import GIVEN_TURNS, encoder_of
from ....upstream.conversations.messages import message_schemas
from ...memory.conversation_cache import ConversationCache
from ...parsed import Parsed
from ...run import Run
from ...typed import TypedChat
from .convert import as_chat
from .inline_files import InlineFile, InlineFiles, ShortBody, as_attachments
from .known_items import Item, KnownItems, Match
from .known_settings import KnownSettings
from .split import split_json, split_typed

_ITEM_BYTES = 450  # An item's own objects, and its places in the stages' lists.
Validate = Callable[[RenderRequest, Json], Parsed]
_Decoded = tuple[Json, dict[str, bytes], list[InlineFile]]
"""A message, its attached files by URL, and the files that were taken out of its JSON."""


class HistoryReader:
    def __init__(
        self, stock: ServingRender, settings: RenderSettings, cache: ConversationCache
    ) -> None:
        self._limits, self._schemas = settings.limits, message_schemas(stock)
        renderer = stock.online_renderer.renderer
        self._tokenizer_reads_urls = tokenizer_reads_urls(renderer)
        # Any other encoder may read a file's URL itself.
        takes_media = renderer.mm_processor and encoder_of(stock.online_renderer) in GIVEN_TURNS
        self._files = InlineFiles() if takes_media else None
        self._items = KnownItems(cache)
        self.known_settings = KnownSettings(stock, settings)

    async def read(self, request: RenderRequest, validate: Validate, run: Run) -> Parsed:
        """Takes any request but a completion. Raises `StepAside` if it must be read whole."""
        schema = self._schemas[request.message_schema]
        with _leaving_errors_to_vllm():
            match, body = self._match(request)
            items = self._all_items(match, request, body, run)
            system_json = b'{"system":%s}' % (match.split.system or b"null")
            system = read_object(system_json, "body", self._limits)["system"]
        may_wait = any(map(attrgetter("may_wait"), items))
        for item in filter(attrgetter("attachments"), items):
            request.attachments.update(item.attachments)
        with (cached := self._items.remember(match, items)):
            if self._tokenizer_reads_urls and (may_wait or request.attachments):
                raise StepAside("download")
            validated, payload = await self.known_settings.of(
                request, match.split, items, partial(validate, request), run
            )
            cached.keep(self, None, validated.weight)  # Later stages' states refer to the settings.
            parts = sum(map(attrgetter("parts"), items))
            check_part_count(parts + validated.tool_count, self._limits)
            given = list(map(attrgetter("message"), items))
            given = schema.after_settings(given, validated.found_tools)
            with _leaving_errors_to_vllm():
                messages = as_chat(schema, given, system, cached)
            if not messages:
                raise StepAside("invalid")
        messages = validated.opening + messages
        return Parsed(validated.request_model, payload, may_wait, None, messages, validated, cached)

    def _match(self, request: RenderRequest) -> tuple[Match, ShortBody]:
        """Splits the request into its messages, and finds the known ones."""
        if isinstance(text := request.body, TypedChat):
            return self._items.match("typed", split_typed(text)), ShortBody(b"")
        assert isinstance(text, bytes)
        name, schema = request.message_schema, self._schemas[request.message_schema]
        body = self._files.take_out(text) if self._files else ShortBody(text)
        split = split_json(body.text, schema, self._limits)
        if any(map(body.files_in, (split.settings, split.tools, split.system))):
            # Base64 outside the messages is no media file, so the body is split as it was sent.
            split, body = split_json(text, schema, self._limits), ShortBody(text)
        return self._items.match(name, split), body

    def _all_items(
        self, match: Match, request: RenderRequest, body: ShortBody, run: Run
    ) -> list[Item]:
        """The known items, with the new ones validated and put in their places."""
        new = [index for index, item in enumerate(match.found) if item is None]
        run.report.caches.append(("messages", len(match.found) - len(new), len(new)))
        texts = [bytes(match.split.messages[index]) for index in new]
        decoded: list[_Decoded]
        if isinstance(request.body, TypedChat):
            decoded = [(*request.body.message(index), []) for index in new]
        else:
            decoded = self._decode(request.api, body, texts)
        values = [value for value, _, _ in decoded]
        parts = list(map(parts_in, values))
        check_part_count(sum(parts), self._limits)
        if sum(map(len, match.split.messages)) > self._limits.max_json_values:
            check_arguments(arguments_in({"input": values}), self._limits)
        items, messages = [], self._schemas[request.message_schema].validate(values)
        for text, one, message, count in zip(texts, decoded, messages, parts, strict=True):
            value, attachments, files = one
            request.attachments.update(attachments)
            may_wait = not message.is_plain and needs_fetching({"input": [value]}, run.media)
            file_bytes = sum(len(file.data) for file in files) or sum(
                map(len, attachments.values())
            )
            size = len(text) + file_bytes
            weight = size + message.weight + _ITEM_BYTES
            items.append(
                Item(text, Raw(text), message, count, may_wait, attachments, files, size, weight)
            )
        made = iter(items)
        return [item or next(made) for item in match.found]

    def _decode(self, api: Api, body: ShortBody, texts: list[bytes]) -> list[_Decoded]:
        decoded: list[_Decoded] = []
        for value, text in zip(self._read_messages(texts), texts, strict=True):
            files = body.files_in(text)
            attachments = as_attachments(api, value, files) if files else {}
            if files and not attachments:  # vLLM would read some of that base64 as text.
                (value,) = self._read_messages([body.as_sent(text)])
            decoded.append((value, attachments, files))
        return decoded

    def _read_messages(self, texts: list[bytes]) -> list[Json]:
        """Reads them inside a body, so that the limit on nesting counts as it would there."""
        values = read_object(b'{"messages":[%s]}' % b",".join(texts), "body", self._limits)
        if not all(type(value) is dict for value in values["messages"]):
            raise StepAside("json")
        return values["messages"]


@contextmanager
def _leaving_errors_to_vllm() -> Iterator[None]:
    """An error from here would number only the new messages."""
    try:
        yield
    except (RequestError, ValidationError, VLLMClientError) as error:
        cause = isinstance(error, RequestError) and (error.reason, error.field)
        if cause == (Reason.LIMIT_EXCEEDED, "messages"):
            raise
        raise StepAside("invalid") from None
