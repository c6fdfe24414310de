"""How vLLM gets a request's media: inline bytes, guarded downloads, and headers for pixels."""

from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from typing import Any

import pybase64
from vllm.config import ModelConfig
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector, MediaIO

from ..core.errors import Reason, RequestError
from ..core.requests import Json
from .download import check_size, download
from .fast.image_header import HeaderImageIO
from .run import CURRENT, Run

_URL_KEYS = frozenset({"image_url", "audio_url", "video_url", "source"})
_LISTS = ("messages", "input", "content", "output")


@MEDIA_CONNECTOR_REGISTRY.register("tokenside")
class Connector(MediaConnector):
    """vLLM makes one for each message that has media."""

    def fetch_image(self, image_url: str, *, image_mode: str | None = "RGB") -> Any:
        run = CURRENT.get()
        image = self.load_from_url(image_url, self._loader(image_mode, run))
        run.images.append(image.original_bytes)
        return image

    async def fetch_image_async(self, image_url: str, *, image_mode: str | None = "RGB") -> Any:
        run = CURRENT.get()
        place = len(run.images)  # Taken before the wait: downloads end in any order.
        run.images.append(b"")
        image = await self.load_from_url_async(image_url, self._loader(image_mode, run))
        run.images[place] = image.original_bytes
        return image

    def _loader(self, image_mode: str | None, run: Run) -> MediaIO:
        loader = self._image_io(image_mode)
        return HeaderImageIO(loader, run) if "image_layout" in run.paths else loader

    def load_from_url(self, url: str, media_io: MediaIO, **_: object) -> Any:
        if not _is_at_hand(url):
            raise RuntimeError("vLLM's blocking download would pass by the address guard")
        if url.startswith("data:"):
            return self._load_data_url(url, media_io)
        return media_io.load_bytes(CURRENT.get().inline[url])

    async def load_from_url_async(self, url: str, media_io: MediaIO, **_: object) -> Any:
        if _is_at_hand(url):
            return self.load_from_url(url, media_io)
        # vLLM checks the scheme, --allowed-media-domains and --allowed-local-media-path, and
        # then asks its connection for the bytes.
        self.connection = _Connection()
        return await super().load_from_url_async(url, media_io)


class _Connection:
    async def async_get_bytes(self, url: str, **_: object) -> bytes:
        return await download(url, CURRENT.get())


class _AsBytes(MediaIO):
    def load_bytes(self, data: bytes) -> bytes:
        return data

    def load_base64(self, media_type: str, data: str) -> bytes:
        return pybase64.b64decode(data, validate=True)

    def load_file(self, filepath: Path) -> bytes:
        return filepath.read_bytes()


async def embed_media(body: Json, config: ModelConfig) -> None:
    """Rewrites the body's media as data URLs, for renderers that read URLs themselves.

    mistral_common would download each one a second time, past the guard.
    """
    connector = Connector(
        allowed_local_media_path=config.allowed_local_media_path,
        allowed_media_domains=config.allowed_media_domains,
    )
    run, size, deadline = CURRENT.get(), 0, monotonic() + CURRENT.get().limits.media_timeout
    for kind, holder, key in _urls(body):
        if not (url := holder[key]).startswith("data:"):
            if monotonic() > deadline:
                raise RequestError(
                    "The media URLs took too long (--media-timeout).",
                    kind,
                    Reason.MEDIA_FETCH_FAILED,
                )
            data = await connector.load_from_url_async(url, _AsBytes())
            check_size(size := size + len(data), run)  # For each use, since each is a copy.
            # Any type of the right kind will do: the bytes decide how they are read.
            mime_type = "audio/wav" if kind == "audio_url" else "image/png"
            holder[key] = f"data:{mime_type};base64,{pybase64.b64encode_as_string(data)}"


def may_wait(body: Json) -> bool:
    """Whether any of the body's media has to be fetched."""
    return not all(_is_at_hand(holder[key]) for _, holder, key in _urls(body))


def _is_at_hand(url: str) -> bool:
    return url.startswith("data:") or (url.startswith("inline:") and url in CURRENT.get().inline)


def _urls(holder: Json, depth: int = 0) -> Iterator[tuple[str, Json, str]]:
    """Each media URL's kind, and the dict and key that hold it, in a body of any API and shape."""
    for name in _LISTS:
        for part in parts if isinstance(parts := holder.get(name), list) else ():
            if not isinstance(part, dict):
                continue
            for kind in _URL_KEYS.intersection(part):
                owner, key = (part[kind], "url") if isinstance(part[kind], dict) else (part, kind)
                if owner.get(key) and isinstance(owner[key], str):
                    yield kind, owner, key
            if depth < 3 and list in (type(part.get("content")), type(part.get("output"))):
                yield from _urls(part, depth + 1)
