"""Remembers the turn and the images that vLLM parses from each message of a conversation."""

from operator import attrgetter

import msgspec
from vllm.renderers import BaseRenderer, ChatParams

from .....core.fast_paths import StepAside
from .....core.requests import Json
from .....core.weigh import weigh
from ....upstream.conversations.conversation import Conversation, content_format
from ....upstream.conversations.message_reader import MediaItem, MessageReader
from ....upstream.conversations.messages import Message
from ....upstream.conversations.plain_messages import plain_turn
from ....upstream.media.pixelless_image import is_pixelless
from ...memory.compare import equal_items, same
from ...memory.conversation_cache import CachedConversation
from ...run import Run

_IMAGE_BYTES = 3000  # Apart from its file.
_PLAIN_TURN_BYTES = 300


class _ParsedMessage(msgspec.Struct, gc=False):
    turn: Json
    weight: int
    images: list[MediaItem] | None = []
    """None if the message has media that must be read anew for each request."""
    images_before: int = 0
    """The images of earlier messages. In the string format a placeholder may depend on them."""


class _ParsedConversation(msgspec.Struct, gc=False):
    params: ChatParams
    content_format: str
    messages: list[Message]
    parsed: list[_ParsedMessage]
    first_with_media: int


class KnownTurns:
    def __init__(self, renderer: BaseRenderer) -> None:
        self._renderer = renderer

    def converse(
        self, messages: list[Message], params: ChatParams, cached: CachedConversation, run: Run
    ) -> Conversation:
        last: _ParsedConversation | None = cached.recall(self)
        is_alike = last and last.params is params
        shape = last.content_format if last and is_alike else content_format(self._renderer, params)
        all_parsed, known = _reusable(last, messages, params, shape)
        reader, first_with_media = MessageReader(self._renderer, params, shape), len(messages)
        for message in messages[len(all_parsed) :]:
            parsed = known.get(message)
            if parsed is None and message.is_plain:
                parsed = _parse_plain(message, shape)
            elif parsed is None or parsed.images != []:
                if not (parsed and _add_known_images(parsed, shape, reader, run)):
                    parsed = _parse_with_vllm(message, reader, run)
                if parsed.images != []:
                    first_with_media = min(first_with_media, len(all_parsed))
            all_parsed.append(parsed)
        state = _ParsedConversation(params, shape, messages, all_parsed, first_with_media)
        cached.keep(self, state, sum(map(attrgetter("weight"), all_parsed)))
        return reader.conversation(list(map(attrgetter("turn"), all_parsed)))


def _reusable(
    last: _ParsedConversation | None, messages: list[Message], params: ChatParams, shape: str
) -> tuple[list[_ParsedMessage], dict[Message, _ParsedMessage]]:
    """The results for the unchanged first messages, up to any media, and for other known ones."""
    if not last or last.content_format != shape:
        return [], {}
    if not same(last.params.media_io_kwargs, params.media_io_kwargs):
        return [], {}
    count = min(equal_items(messages, last.messages), last.first_with_media)
    return last.parsed[:count], dict(zip(last.messages[count:], last.parsed[count:], strict=True))


def _add_known_images(known: _ParsedMessage, shape: str, reader: MessageReader, run: Run) -> bool:
    """Adds a known message's images to the request. False if the message must be parsed again."""
    fits = shape == "openai" or known.images_before == reader.image_count()
    if not (fits and known.images and "image_layout" in run.paths):
        return False
    for image, uuid in known.images:
        reader.add_image(image, uuid)
        if image is not None:
            run.media.image_files.append(image.original_bytes)
    return True


def _parse_plain(message: Message, shape: str) -> _ParsedMessage:
    turn = plain_turn(message.value, shape)
    calls = turn.get("tool_calls")
    arguments = weigh(*[call["function"]["arguments"] for call in calls]) if calls else 0
    return _ParsedMessage(turn, _PLAIN_TURN_BYTES + arguments)


def _parse_with_vllm(message: Message, reader: MessageReader, run: Run) -> _ParsedMessage:
    before = reader.image_count()
    turns, media = reader.read(message.fresh())
    if len(turns) != 1:
        raise StepAside("request")
    # Reading also parses the message's own tool arguments in place.
    weight = max(weigh(message.value, turns) - message.weight, 0)
    images = [image for image, _ in media if image is not None]
    if len(media) != reader.image_count() - before or not all(map(is_pixelless, images)):
        return _ParsedMessage(turns[0], weight, None)
    already_charged = set(map(id, run.media.attachments.values()))
    files = [image.original_bytes for image in images]
    weight += sum(len(file) for file in files if id(file) not in already_charged)
    return _ParsedMessage(turns[0], weight + _IMAGE_BYTES * len(media), media, before)
