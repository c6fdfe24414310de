"""A known message's turns and images are made once."""

from operator import attrgetter

import msgspec
from vllm.renderers import BaseRenderer, ChatParams

from .....core.fast_paths import StepAside
from .....core.requests import Json
from .....core.weigh import weigh
from ....upstream.conversation import Conversation, content_format
from ....upstream.forms import Message
from ....upstream.message_reader import MediaItem, MessageReader
from ....upstream.pixelless_image import is_pixelless
from ....upstream.plain_messages import plain_turn
from ...memory.compare import equal_items, same
from ...memory.trails import NO_TRAIL, Trail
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

    def converse(
        self, messages: list[Message], params: ChatParams, trail: Trail, run: Run
    ) -> Conversation:
        if params is not self._params:
            self._params, self._shape = params, content_format(self._renderer, params)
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
                made = _read(message, made, reader, shape, run)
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


_is_plain = attrgetter("is_plain")


def _made_plainly(message: Message, shape: str) -> _Made:
    turn = plain_turn(message.value, shape)
    calls = turn.get("tool_calls")
    arguments = weigh(*[call["function"]["arguments"] for call in calls]) if calls else 0
    return _Made(turn, _PLAIN_TURN_BYTES + arguments)


def _read(
    message: Message, known: _Made | None, reader: MessageReader, shape: str, run: Run
) -> _Made:
    before = reader.image_count()
    fits = known and (shape == "openai" or known.images_before == before)
    if fits and known and known.images and "image_layout" in run.paths:
        for image, uuid in known.images:
            reader.add_image(image, uuid)
            if image is not None:
                run.media.image_files.append(image.original_bytes)
        return known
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
