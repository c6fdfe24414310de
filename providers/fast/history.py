"""The `history` fast path: a message that a worker has seen is not read or checked again.

Messages are remembered one by one, by their JSON's bytes, so the order and the company in which
they come back do not matter.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
from cachetools import LRUCache
from vllm.renderers import BaseRenderer, ChatParams
from vllm.renderers.chat_utils.chat_message import _postprocess_messages, parse_chat_message_content
from vllm.renderers.chat_utils.item_tracker import MultiModalItemTracker
from vllm.renderers.hf import HfRenderer, safe_apply_chat_template
from vllm.renderers.inputs.preprocess import parse_dec_only_prompt
from vllm.renderers.online_renderer import OnlineRenderer

from ...core.json_text import (
    check_message_count,
    check_part_count,
    list_length,
    parts_in,
    read_body,
)
from ...core.requests import Json
from ..media import may_wait
from ..run import Run, StepAside
from ..stock import WITH_AND_WITHOUT_TOOLS
from .image_header import is_pixelless
from .tool_lists import ToolLists, shareable

_WORTH_BYTES = 4096
_LOOK_BYTES = 1 << 16
_STAND_IN_TOOLS = b'[{"type":"function","function":{"name":"a"}}]'
# These change how a message is read, or make vLLM look at the messages' original form.
_SPOILERS = ("chat_template", "media_io_kwargs", "mm_processor_kwargs", "kv_transfer_params")


class _Outline(msgspec.Struct):
    messages: list[msgspec.Raw]
    tools: msgspec.Raw = msgspec.Raw()
    tool_choice: msgspec.Raw = msgspec.Raw()


_outline = msgspec.json.Decoder(_Outline).decode


@dataclass(slots=True)
class Entry:
    raw: msgspec.Raw
    key: tuple[int, bytes, bytes]
    message: Any = None
    """As vLLM's request model holds it."""
    turns: list[Json] | None = None
    """As the template sees it. None until it has been read."""
    images: list[Any] = field(default_factory=list)
    parts: int = 0
    """Towards `--max-parts`."""


class History:
    def __init__(self, online: OnlineRenderer, cache_bytes: int) -> None:
        renderer, config = online.renderer, online.model_config
        if type(renderer) is not HfRenderer or online.use_harmony:
            raise StepAside("the model reads messages in its own way")
        how = online.chat_template, online.chat_template_content_format
        formats = {
            renderer._resolve_content_format(ChatParams(*how, {"tools": tools}))
            for tools in WITH_AND_WITHOUT_TOOLS
        }
        if len(formats) > 1 or config.enable_prompt_embeds or renderer.use_unified_vision_chunk:
            raise StepAside("how the model reads a message depends on the rest of the request")
        (self._format,) = formats
        media = config.multimodal_config
        self._interleave = self._format == "string" and bool(media and media.interleave_mm_strings)
        size = cache_bytes * 7 // 8
        # The bytes, the strings made from them and an image's file, and the objects around those.
        self._entries = LRUCache[object, Entry](size, lambda e: 4 * len(e.raw) + 2000)
        self._tools = ToolLists(cache_bytes - size)

    def read(self, text: bytes, run: Run) -> Json | None:
        """The body with only its new messages, or None if this path has nothing to offer.

        Leaves an entry for every message in `run.history`.
        """
        if len(text) < _WORTH_BYTES or not _has_an_answer(text):
            return None
        try:
            outline = _outline(text)
        except (ValueError, RecursionError):
            return None
        if not (raws := outline.messages):
            return None
        check_message_count(len(raws), run.limits)
        entries = [self._find(raw, "image_layout" in run.paths) for raw in raws]
        new = [entry for entry in entries if entry.turns is None]
        changes = [(raws[0], raws[-1], b",".join(entry.raw for entry in new))]
        tools_text = shareable(outline.tools, outline.tool_choice)
        if tools := self._tools.find(tools_text):
            changes.append((outline.tools, outline.tools, _STAND_IN_TOOLS))
        body = read_body(_spliced(text, changes), run.limits)
        for entry, message in zip(new, body["messages"], strict=True):
            entry.parts = parts_in(message)
        parts = sum(entry.parts for entry in entries)
        check_part_count(parts + list_length(tools or body.get("tools")), run.limits)
        variables = body.get("chat_template_kwargs") or {}
        if (
            any(map(body.get, _SPOILERS))
            or type(variables) is not dict
            or "chat_template" in variables
        ):
            run.stepped_aside("history", "request")
        elif may_wait(body):
            run.stepped_aside("history", "download")
        else:
            run.history, run.tools_text, run.tools = entries, tools_text, tools
            if tools_text:
                run.report.caches.append(("tools", int(bool(tools)), int(not tools)))
            run.report.caches.append(("messages", len(raws) - len(new), len(new)))
            return body
        return None

    def restore(self, request: Any, run: Run) -> None:
        """Puts back what `read` left out, into vLLM's request model."""
        new = iter(request.messages)
        for entry in run.history:
            if entry.turns is None:
                entry.message = next(new)
        request.messages = [entry.message for entry in run.history]
        if run.tools:
            request.tools = run.tools
        elif run.tools_text and request.tools:
            self._tools.keep(run.tools_text, request.tools)

    def _find(self, raw: msgspec.Raw, images_too: bool) -> Entry:
        view = memoryview(raw)
        key = (len(view), bytes(view[:96]), bytes(view[-96:]))  # Hashing it all would cost more.
        entry = self._entries.get(key)
        if entry and entry.raw == raw and (images_too or not entry.images):
            return entry
        return Entry(raw, key)

    def render(
        self, renderer: BaseRenderer, params: ChatParams, run: Run
    ) -> tuple[list[Json], Json]:
        """Takes the place of `HfRenderer.render_messages`."""
        tracker = MultiModalItemTracker(renderer.model_config, params.media_io_kwargs)
        if renderer.mm_processor:
            tracker.mm_processor = renderer.mm_processor  # Or it would build another.
        conversation: list[Json] = []
        for entry in run.history:
            conversation += entry.turns or self._read_message(entry, tracker)
            for image in entry.images:
                tracker.add("image", (image, None))
                tracker.decoded_budget.charge(image.width * image.height * 4)
                run.images.append(image.original_bytes)
        media, uuids = tracker.resolve_items()
        variables = params.get_apply_chat_template_kwargs()
        text = safe_apply_chat_template(
            renderer.model_config, renderer.tokenizer, conversation, **variables
        )
        prompt = parse_dec_only_prompt(text)
        if media is not None:
            prompt |= {"multi_modal_data": media, "multi_modal_uuids": uuids}
        run.used("history")
        return conversation, prompt

    def _read_message(self, entry: Entry, tracker: MultiModalItemTracker) -> list[Json]:
        items = tracker._items_by_modality
        before = {modality: len(some) for modality, some in items.items()}
        turns = parse_chat_message_content(entry.message, tracker, self._format, self._interleave)
        _postprocess_messages(turns)
        added = [
            item for modality, some in items.items() for item in some[before.get(modality, 0) :]
        ]
        # In the string format, an image's placeholder may depend on how many came before it.
        reusable = self._format == "openai" and all(
            uuid is None and is_pixelless(image) and not image.doubt for image, uuid in added
        )
        if reusable or not added:
            images = [image for image, _ in added]
            kept = replace(entry, raw=entry.raw.copy(), turns=turns, images=images)
            if self._entries.getsizeof(kept) <= self._entries.maxsize:
                self._entries[kept.key] = kept
        return turns


def _spliced(text: bytes, changes: list[tuple[msgspec.Raw, msgspec.Raw, bytes]]) -> bytes:
    """Each change puts its bytes in the place of all from one view into `text` to another."""
    base, done, parts = _address(text), 0, list[bytes]()
    spans = ((_address(first), _address(last) + len(last), new) for first, last, new in changes)
    for start, end, new in sorted(spans):
        parts += text[done : start - base], new
        done = end - base
    return b"".join((*parts, text[done:]))


def _has_an_answer(text: bytes) -> bool:
    """A first turn has no history, and looking for one would only add a pass over its bytes."""
    mark = b'"assistant"'
    return text.find(mark, -_LOOK_BYTES) >= 0 or text.find(mark, 0, _LOOK_BYTES) >= 0


def _address(buffer: Any) -> int:
    """A `Raw` is a view into the text that it came from, and tells its place no other way."""
    return np.frombuffer(buffer, np.uint8).__array_interface__["data"][0]
