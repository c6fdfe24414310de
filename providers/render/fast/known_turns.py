"""The `history` fast path's conversing: a known message's turns and images are made once."""

from typing import Any
from weakref import WeakKeyDictionary

from vllm.renderers import ChatParams
from vllm.renderers.hf import HfRenderer
from vllm.renderers.online_renderer import OnlineRenderer

from ....core.fast_paths import StepAside
from ....core.requests import Json
from ...loading.stock import WITH_AND_WITHOUT_TOOLS
from ...upstream.conversation import Conversation, content_format, has_two_steps
from ...upstream.message_reader import MediaItem, MessageReader
from ...upstream.pixelless_image import is_pixelless
from ..parsed import KnownMessage
from ..run import Run


class KnownTurns:
    def __init__(self, online: OnlineRenderer) -> None:
        renderer = self._renderer = online.renderer
        if type(renderer) is not HfRenderer or online.use_harmony:
            raise StepAside("the model reads messages in its own way")
        template = online.chat_template, online.chat_template_content_format
        formats = {
            content_format(renderer, ChatParams(*template, {"tools": tools}))
            for tools in WITH_AND_WITHOUT_TOOLS
        }
        if len(formats) > 1 or not has_two_steps(renderer):
            raise StepAside("how the model reads a message depends on the rest of the request")
        (self._format,) = formats
        # An entry goes when the read stage forgets its message, whose size allows for the entry.
        self._turns_and_images = WeakKeyDictionary[KnownMessage, tuple[list[Json], list[Any]]]()

    def converse(self, messages: list[KnownMessage], params: ChatParams, run: Run) -> Conversation:
        reader = MessageReader(self._renderer, params, self._format)
        headers_suffice = "image_layout" in run.paths
        all_turns: list[Json] = []
        for message in messages:
            turns, images = self._turns_and_images.get(message) or (None, ())
            if turns is None or (images and not headers_suffice):
                turns, media = reader.read(message.validated)
                if all(map(self._is_reusable, media)):
                    self._turns_and_images[message] = turns, [image for image, _ in media]
            else:
                for image in images:
                    reader.add_image(image)
                    run.media.image_files.append(image.original_bytes)
            all_turns += turns
        return reader.conversation(all_turns)

    def _is_reusable(self, item: MediaItem) -> bool:
        image, uuid = item
        # In the string format, an image's placeholder may depend on how many came before it.
        return (
            self._format == "openai"
            and uuid is None
            and is_pixelless(image)
            and not image.decode_reason
        )
