"""The files behind a prompt's media items, and the way from such a file back to an item."""

from contextvars import copy_context
from typing import Any

import xxhash
from vllm.renderers import BaseRenderer
from vllm.renderers.hf import parse_chat_messages  # Its own module has moved since vLLM 0.30.

from ...core.requests import PART_TYPES, Json
from ..upstream.media.unread_file import File
from ..upstream.stock.refusals import blaming_the_request
from .connector import Readers, RequestMedia


def digest_of(file: File) -> bytes:
    """Not for telling one tenant's file from another's: a client can make two that collide."""
    return xxhash.xxh3_128_digest(file.encode() if isinstance(file, str) else file)


def files_of_items(
    modality: str, items: Any, count: int, media: RequestMedia
) -> list[tuple[Any, File | None]]:
    """Each item with its file. There are none for embeddings, or for the chunks of a clip."""
    if type(items) is not list:  # Embeddings, joined into one tensor.
        return [(items, None)] * count
    files = media.files[kind_of_file(modality)]
    has_file = [
        item is not None and (modality != "vision_chunk" or item["type"] == "image")
        for item in items
    ]
    remaining = iter(files if sum(has_file) == len(files) else ())
    own_files = [next(remaining, None) if has_one else None for has_one in has_file]
    return list(zip(items, own_files, strict=True))


def load_again(
    files: list[tuple[str, File]],
    renderer: BaseRenderer,
    options: Json | None,
    media: RequestMedia,
    readers: Readers | None = None,
) -> list[Any]:
    """Takes each file with its modality. vLLM reads them as it would a message with those files."""
    items: dict[tuple[str, File], Any] = {}
    for modality in dict(files):
        distinct = list(dict.fromkeys(one for one in files if one[0] == modality))
        arguments = modality, [file for _, file in distinct], renderer, options, readers
        loaded = copy_context().run(_load, *arguments, media.for_next_request())
        items.update(zip(distinct, loaded, strict=True))
    return [items[one] for one in files]


def _load(
    modality: str,
    files: list[File],
    renderer: BaseRenderer,
    options: Json | None,
    readers: Readers | None,
    media: RequestMedia,
) -> list[Any]:
    key, attachments, parts = PART_TYPES[kind_of_file(modality)], dict[str, bytes](), []
    for file in files:
        if isinstance(file, str) or file[:5].lower() == b"data:":
            url = file if isinstance(file, str) else file.decode()
        else:
            attachments[url := f"attachment:{len(attachments)}"] = file
        parts.append({"type": key, key: {"url": url}})
    media.begin_render(attachments, readers)
    messages = [{"role": "user", "content": parts}]
    with blaming_the_request():
        return parse_chat_messages(messages, renderer.model_config, "openai", options)[1][modality]


def kind_of_file(modality: str) -> str:
    return "image" if modality == "vision_chunk" else modality
