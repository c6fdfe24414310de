"""vLLM's `parse_chat_messages`, one message at a time."""

from typing import Any

from vllm.renderers import ChatParams
from vllm.renderers.chat_utils.chat_message import _postprocess_messages, parse_chat_message_content
from vllm.renderers.chat_utils.item_tracker import MultiModalItemTracker
from vllm.renderers.hf import HfRenderer

from ...core.requests import Json
from .conversation import Conversation

MediaItem = tuple[Any, str | None]
"""An image, a sound or a video, and its uuid."""


class MessageReader:
    """Gathers one request's conversation, and holds its media against vLLM's limits."""

    def __init__(self, renderer: HfRenderer, params: ChatParams, content_format: str) -> None:
        config = renderer.model_config
        self._format = content_format
        self._interleave = content_format == "string" and bool(
            config.multimodal_config and config.multimodal_config.interleave_mm_strings
        )
        self._tracker = MultiModalItemTracker(config, params.media_io_kwargs)
        if renderer.mm_processor:
            self._tracker.mm_processor = renderer.mm_processor  # Or it would build another.

    def read(self, message: Json) -> tuple[list[Json], list[MediaItem]]:
        """The message's turns, and the media that it added."""
        by_modality = self._tracker._items_by_modality
        before = {modality: len(items) for modality, items in by_modality.items()}
        turns = parse_chat_message_content(message, self._tracker, self._format, self._interleave)
        _postprocess_messages(turns)
        added = [
            item
            for modality, items in by_modality.items()
            for item in items[before.get(modality, 0) :]
        ]
        return turns, added

    def image_count(self) -> int:
        return len(self._tracker._items_by_modality.get("image", ()))

    def add_image(self, image: Any, uuid: str | None) -> None:
        """Counts an image that an earlier request's `read` gave, as `read` would."""
        self._tracker.add("image", (image, uuid))
        if image is not None:
            width, height = image.media.size
            self._tracker.decoded_budget.charge(width * height * 4)

    def conversation(self, turns: list[Json]) -> Conversation:
        return Conversation(turns, *self._tracker.resolve_items())
