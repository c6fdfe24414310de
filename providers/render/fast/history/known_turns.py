"""A known message's turns and images are made once."""

from typing import Any, NamedTuple

from vllm.renderers import BaseRenderer, ChatParams

from .....core.requests import Json
from .....core.weigh import weigh
from ....upstream.conversation import Conversation, content_format
from ....upstream.forms import Message
from ....upstream.message_reader import MediaItem, MessageReader
from ....upstream.pixelless_image import is_pixelless
from ...memory.compare import same
from ...memory.trails import Trail
from ...run import Run

_IMAGE_BYTES = 3000  # Beside its file.


class _Turns(NamedTuple):
    turns: list[Json]
    images: list[Any]
    weight: int


class _Conversed(NamedTuple):
    params: ChatParams
    content_format: str
    by_message: dict[Message, _Turns]


class KnownTurns:
    def __init__(self, renderer: BaseRenderer) -> None:
        self._renderer = renderer

    def converse(
        self, messages: list[Message], params: ChatParams, trail: Trail, run: Run
    ) -> Conversation:
        shape, known = self._still_valid(trail.recall(self), params)
        reader = MessageReader(self._renderer, params, shape)
        headers_suffice = "image_layout" in run.paths
        by_message: dict[Message, _Turns] = {}
        all_turns: list[Json] = []
        for message in messages:
            made = known.get(message)
            if made is None or (made.images and not headers_suffice):
                turns, media = reader.read(message.fresh())
                if all(_is_reusable(item, shape) for item in media):
                    by_message[message] = _weighed(message, turns, [image for image, _ in media])
            else:
                turns, by_message[message] = made.turns, made
                for image in made.images:
                    reader.add_image(image)
                    run.media.image_files.append(image.original_bytes)
            all_turns += turns
        weight = sum([made.weight for made in by_message.values()])
        trail.keep(self, _Conversed(params, shape, by_message), weight)
        return reader.conversation(all_turns)

    def _still_valid(
        self, last: _Conversed | None, params: ChatParams
    ) -> tuple[str, dict[Message, _Turns]]:
        """The content format for these settings, and what was made under ones that read alike."""
        if last and last.params is params:
            return last.content_format, last.by_message
        shape = content_format(self._renderer, params)
        if not last or last.content_format != shape:
            return shape, {}
        alike = same(last.params.media_io_kwargs, params.media_io_kwargs)
        return shape, last.by_message if alike else {}


def _weighed(message: Message, turns: list[Json], images: list[Any]) -> _Turns:
    """Reading also parses the message's own tool arguments in place."""
    weight = weigh(message.value, turns) - message.weight
    weight += sum(len(image.original_bytes) + _IMAGE_BYTES for image in images)
    return _Turns(turns, images, weight)


def _is_reusable(item: MediaItem, shape: str) -> bool:
    image, uuid = item
    # In the string format, an image's placeholder may depend on how many came before it.
    return shape == "openai" and uuid is None and is_pixelless(image) and not image.decode_reason
