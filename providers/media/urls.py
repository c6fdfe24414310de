"""The media URLs in a request's body, before vLLM has seen it."""

from collections.abc import Iterator

import pybase64
from vllm.config import ModelConfig
from vllm.renderers import BaseRenderer
from vllm.utils.mistral import is_mistral_tokenizer

from ...core.errors import Reason, RequestError
from ...core.requests import Json
from ...core.settings import Limits
from .connector import Connector, RequestMedia, current_media
from .download import check_media_size

_URL_KEYS = frozenset({"image_url", "audio_url", "video_url", "source"})
_LIST_KEYS = ("messages", "input", "content", "output")


def needs_fetching(body: Json, media: RequestMedia) -> bool:
    return not all(media.is_at_hand(holder[key]) for _, holder, key in _urls(body))


def tokenizer_reads_urls(renderer: BaseRenderer) -> bool:
    """If so, a body needs `embed_media`."""
    return bool(is_mistral_tokenizer(renderer.tokenizer) and renderer.mm_processor)


def has_uuids(body: Json) -> bool:
    return any(part.get("uuid") is not None for part in _parts(body))


async def embed_media(body: Json, config: ModelConfig, limits: Limits) -> None:
    """Rewrites the body's media as data URLs, for renderers that read URLs themselves.

    mistral_common would download each one a second time, past the guard.
    """
    connector = Connector(
        allowed_local_media_path=config.allowed_local_media_path,
        allowed_media_domains=config.allowed_media_domains,
    )
    size, downloads = 0, current_media().downloads
    for kind, holder, key in _urls(body):
        if (url := holder[key])[:5].lower() == "data:":
            continue
        if downloads.seconds_waited > limits.media_timeout:
            message = "The media URLs took too long (--media-timeout)."
            raise RequestError(message, kind, Reason.MEDIA_FETCH_FAILED)
        data = await connector.fetch_bytes(url)
        check_media_size(size := size + len(data), limits)  # For each use, since each is a copy.
        # Any type of the right kind will do: the bytes decide how they are read.
        mime_type = "audio/wav" if kind == "audio_url" else "image/png"
        holder[key] = f"data:{mime_type};base64,{pybase64.b64encode_as_string(data)}"


def _urls(body: Json) -> Iterator[tuple[str, Json, str]]:
    """Each media URL's kind, and the dict and key that hold it."""
    for part in _parts(body):
        for kind in _URL_KEYS.intersection(part):
            holder, key = (part[kind], "url") if isinstance(part[kind], dict) else (part, kind)
            if holder.get(key) and isinstance(holder[key], str):
                yield kind, holder, key


def _parts(holder: Json, depth: int = 0) -> Iterator[Json]:
    """The messages, items and content parts of a body of any API and shape."""
    for name in _LIST_KEYS:
        for part in parts if isinstance(parts := holder.get(name), list) else ():
            if isinstance(part, dict):
                yield part
                if depth < 3 and list in (type(part.get("content")), type(part.get("output"))):
                    yield from _parts(part, depth + 1)
