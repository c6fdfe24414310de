"""A known message's turns and images are made once."""

from operator import attrgetter

import msgspec
from vllm.multimodal.media import ImageMediaIO
from vllm.renderers import BaseRenderer, ChatParams

from .....core.fast_paths import StepAside
from .....core.requests import Json
from .....core.weigh import weigh
from ....media.connector import RequestMedia
from ....upstream.conversations.conversation import Conversation, content_format
from ....upstream.conversations.message_reader import MediaItem, MessageReader
from ....upstream.conversations.messages import Message
from ....upstream.conversations.plain_messages import has_plain_parts, parts_turn, plain_turn
from ....upstream.media.image_loader import image_loader
from ....upstream.media.pixelless_image import is_pixelless
from ...memory.compare import equal_items, same
from ...memory.conversation_cache import NO_TRAIL, Trail
from ...run import Run

_IMAGE_BYTES = 3000  # Beside its file.
_PLAIN_TURN_BYTES = 300
_turn_of, _weight_of = attrgetter("turn"), attrgetter("weight")


class _Made(msgspec.Struct, gc=False):
    turn: Json
    weight: int
    images: list[MediaItem] | None = []
    """None if it has media that must be read anew for each request."""
    images_before: int = 0
    """In the string format, an image's placeholder may depend on that."""


class _Conversed(msgspec.Struct, gc=False):
    params: ChatParams
    shape: str
    messages: list[Message]
    made: list[_Made]
    first_with_media: int


class KnownTurns:
    def __init__(self, renderer: BaseRenderer) -> None:
        self._renderer = renderer
        self._params: ChatParams | None = None
        self._shape = ""
        self._loader: ImageMediaIO | None = None

    def converse(
        self, messages: list[Message], params: ChatParams, trail: Trail, run: Run
    ) -> Conversation:
        if params is not self._params:
            self._params, self._shape = params, content_format(self._renderer, params)
            self._loader = None
        shape, reader = self._shape, None
        if trail is NO_TRAIL and all(map(_is_plain, messages)):
            return Conversation([plain_turn(one.value, shape) for one in messages], None, None)
        all_made, known = self._known(trail.recall(self), messages, params)
        first_with_media = len(messages)
        for message in messages[len(all_made) :]:
            made = known.get(message)
            if made is None and message.is_plain:
                made = _made_plainly(message, shape)
            elif made is None or made.images != []:
                reader = reader or MessageReader(self._renderer, params, shape)
                made = self._read(message, made, reader, run)
                if made.images != []:
                    first_with_media = min(first_with_media, len(all_made))
            all_made.append(made)
        conversed = _Conversed(params, shape, messages, all_made, first_with_media)
        trail.keep(self, conversed, sum(map(_weight_of, all_made)))
        turns = list(map(_turn_of, all_made))
        return reader.conversation(turns) if reader else Conversation(turns, None, None)

    def _known(
        self, last: _Conversed | None, messages: list[Message], params: ChatParams
    ) -> tuple[list[_Made], dict[Message, _Made]]:
        """What was made of the first messages, up to any media, and of the other known ones."""
        if not last or last.shape != self._shape:
            return [], {}
        if not same(last.params.media_io_kwargs, params.media_io_kwargs):
            return [], {}
        count = min(equal_items(messages, last.messages), last.first_with_media)
        return last.made[:count], dict(zip(last.messages[count:], last.made[count:], strict=True))

    def _read(
        self, message: Message, known: _Made | None, reader: MessageReader, run: Run
    ) -> _Made:
        before = reader.image_count()
        fits = known and (self._shape == "openai" or known.images_before == before)
        if not (fits and known and known.images and "image_layout" in run.paths):
            known = self._made_from_attachments(message, run.media)
        if known is None:
            return _read_by_vllm(message, reader, run)
        for image, uuid in known.images or ():
            reader.add_image(image, uuid)
            if image is not None:
                run.media.image_files.append(image.original_bytes)
        return known

    def _made_from_attachments(self, message: Message, media: RequestMedia) -> _Made | None:
        if not (self._shape == "openai" and media.image_reader and has_plain_parts(message.value)):
            return None
        turn, urls = parts_turn(message.value)
        if not all(map(media.attachments.__contains__, urls)):
            return None
        if self._loader is None:
            assert self._params
            self._loader = image_loader(self._params.media_io_kwargs, counts_pixels=False)
        load = media.image_reader(self._loader).load_bytes
        images: list[MediaItem] = [(load(media.attachments[url]), None) for url in urls]
        weight = _PLAIN_TURN_BYTES * (1 + len(turn["content"])) + _IMAGE_BYTES * len(images)
        return _Made(turn, weight, images)


_is_plain = attrgetter("is_plain")


def _made_plainly(message: Message, shape: str) -> _Made:
    turn = plain_turn(message.value, shape)
    calls = turn.get("tool_calls")
    arguments = weigh(*[call["function"]["arguments"] for call in calls]) if calls else 0
    return _Made(turn, _PLAIN_TURN_BYTES + arguments)


def _read_by_vllm(message: Message, reader: MessageReader, run: Run) -> _Made:
    before = reader.image_count()
    turns, media = reader.read(message.fresh())
    if len(turns) != 1:
        raise StepAside("request")
    # Reading also parses the message's own tool arguments in place.
    weight = max(weigh(message.value, turns) - message.weight, 0)
    images = [image for image, _ in media if image is not None]
    if len(media) != reader.image_count() - before or not all(map(is_pixelless, images)):
        return _Made(turns[0], weight, None)
    charged = set(map(id, run.media.attachments.values()))  # With their messages.
    files = [image.original_bytes for image in images]
    weight += sum([len(file) for file in files if id(file) not in charged])
    return _Made(turns[0], weight + _IMAGE_BYTES * len(media), media, before)
