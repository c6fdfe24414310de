"""vLLM's `parse_chat_messages`, one message at a time."""

from math import prod
from typing import Any

from vllm.renderers import ChatParams
from vllm.renderers.chat_utils.chat_message import _postprocess_messages, parse_chat_message_content
from vllm.renderers.chat_utils.item_tracker import MultiModalItemTracker
from vllm.renderers.hf import HfRenderer

from ....core.requests import Json
from ..stock.refusals import blaming_the_request
from .conversation import Conversation

FOLLOWS = {
    "history": [
        "vllm.renderers.chat_utils.chat_message:parse_chat_messages",
        "vllm.renderers.chat_utils.chat_message:_postprocess_messages",
        "vllm.renderers.chat_utils.item_tracker:BaseMultiModalItemTracker.add",
        "vllm.renderers.chat_utils.content_parser:MultiModalContentParser.parse_image",
        "vllm.renderers.chat_utils.content_parser:MultiModalContentParser.parse_audio",
        "vllm.renderers.chat_utils.content_parser:MultiModalContentParser.parse_input_audio",
        "vllm.renderers.chat_utils.content_parser:MultiModalContentParser.parse_video",
    ],
}

MediaItem = tuple[str, Any, str | None]
"""A modality, an image, a clip or a sound, and its uuid."""


class MessageReader:
    """Gathers one request's media, within vLLM's limits on their number and size."""

    def __init__(self, renderer: HfRenderer, params: ChatParams, content_format: str) -> None:
        self._config, self._params, self._format = renderer.model_config, params, content_format
        self._tracker = MultiModalItemTracker(self._config, params.media_io_kwargs)
        if renderer.mm_processor:
            self._tracker.mm_processor = renderer.mm_processor  # Or it would build another.

    def read(self, message: Json) -> tuple[list[Json], list[MediaItem]]:
        """The message's turns, and the media that it added."""
        tracker, config = self._tracker, self._config.multimodal_config
        interleave = self._format == "string" and bool(config and config.interleave_mm_strings)
        by_modality = tracker._items_by_modality
        before = {modality: len(items) for modality, items in by_modality.items()}
        options = self._params.mm_processor_kwargs  # They may ask for a clip's sound too.
        turns = parse_chat_message_content(message, tracker, self._format, interleave, options)
        _postprocess_messages(turns)
        added = [
            (modality, *item)
            for modality, items in by_modality.items()
            for item in items[before.get(modality, 0) :]
        ]
        return turns, added

    def counts(self) -> dict[str, int]:
        return {name: len(some) for name, some in self._tracker._items_by_modality.items() if some}

    def add(self, modality: str, item: Any, uuid: str | None) -> None:
        """Counts an item that an earlier request has loaded, as `read` would."""
        with blaming_the_request():
            self._tracker.add(modality, (item, uuid))
            if modality == "image" and item is not None:
                self._tracker.decoded_budget.charge(4 * prod(item.media.size))

    def conversation(self, turns: list[Json]) -> Conversation:
        return Conversation(turns, *self._tracker.resolve_items())
