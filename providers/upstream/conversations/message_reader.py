"""vLLM's `parse_chat_messages`, one message at a time."""

from typing import Any

from vllm import envs
from vllm.renderers import ChatParams
from vllm.renderers.chat_utils.chat_message import _postprocess_messages, parse_chat_message_content
from vllm.renderers.chat_utils.item_tracker import MultiModalItemTracker
from vllm.renderers.hf import HfRenderer

from ....core.requests import Json
from ..stock.refusals import blaming_the_request
from .conversation import Conversation

MediaItem = tuple[Any, str | None]
"""An image, a sound or a video, and its uuid."""


class MessageReader:
    """Gathers one request's conversation, and holds its media against vLLM's limits.

    vLLM's own tracker of media is made only for a message that it must read, or to refuse.
    """

    def __init__(self, renderer: HfRenderer, params: ChatParams, content_format: str) -> None:
        self._renderer, self._params, self._format = renderer, params, content_format
        self._tracker: MultiModalItemTracker | None = None
        self._images: list[MediaItem] = []
        """Those that the tracker has not been given."""
        self._decoded_bytes = 0

    def read(self, message: Json) -> tuple[list[Json], list[MediaItem]]:
        """The message's turns, and the media that it added."""
        tracker, config = self._up_to_date_tracker(), self._renderer.model_config.multimodal_config
        interleave = self._format == "string" and bool(config and config.interleave_mm_strings)
        by_modality = tracker._items_by_modality
        before = {modality: len(items) for modality, items in by_modality.items()}
        options = self._params.mm_processor_kwargs  # They may ask for a clip's sound too.
        turns = parse_chat_message_content(message, tracker, self._format, interleave, options)
        _postprocess_messages(turns)
        added = [
            item
            for modality, items in by_modality.items()
            for item in items[before.get(modality, 0) :]
        ]
        return turns, added

    def image_count(self) -> int:
        tracked = self._tracker._items_by_modality.get("image", ()) if self._tracker else ()
        return len(tracked) + len(self._images)

    def add_image(self, image: Any, uuid: str | None) -> None:
        """Counts an image that was loaded apart, as `read` would."""
        self._images.append((image, uuid))
        if image is not None:
            width, height = image.media.size
            self._decoded_bytes += width * height * 4
        if (
            self._tracker
            or len(self._images) > self._renderer.mm_processor.info.allowed_mm_limits["image"]
            or self._decoded_bytes > envs.VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES
        ):
            self._up_to_date_tracker()

    def conversation(self, turns: list[Json]) -> Conversation:
        if self._tracker:
            return Conversation(turns, *self._tracker.resolve_items())
        if not self._images:
            return Conversation(turns, None, None)
        images, uuids = zip(*self._images, strict=True)
        return Conversation(turns, {"image": list(images)}, {"image": list(uuids)})

    def _up_to_date_tracker(self) -> MultiModalItemTracker:
        renderer = self._renderer
        if self._tracker is None:
            options = self._params.media_io_kwargs
            self._tracker = MultiModalItemTracker(renderer.model_config, options)
            if renderer.mm_processor:
                self._tracker.mm_processor = renderer.mm_processor  # Or it would build another.
        with blaming_the_request():
            for item in self._images:
                self._tracker.add("image", item)
            self._tracker.decoded_budget.charge(self._decoded_bytes)
        self._images, self._decoded_bytes = [], 0
        return self._tracker
