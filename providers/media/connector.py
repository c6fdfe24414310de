"""How vLLM gets a request's media: attached bytes, guarded downloads, and headers for pixels."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, ImageMediaIO, MediaConnector, MediaIO

from ...core.settings import Limits
from .download import Downloads, Waiting

ImageReader = Callable[[ImageMediaIO], MediaIO]
"""Gives the loader to use in place of vLLM's."""

# vLLM builds connectors deep inside its own calls, and passes them nothing of ours.
_CURRENT: ContextVar["RequestMedia"] = ContextVar("media")


class RequestMedia:
    """Where one request's media comes from, and which image files were read for it."""

    def __init__(self, limits: Limits, waiting: Waiting = nullcontext) -> None:
        self._limits, self._waiting = limits, waiting
        self.attachments: Mapping[str, bytes] = {}
        self.image_reader: ImageReader | None = None
        self.image_files: list[bytes] = []
        """In the order of the messages."""
        self.image_uuids: list[str | None] = []
        """Of those files, if any has one and the files were asked for."""

    @cached_property
    def downloads(self) -> Downloads:
        return Downloads(self._limits, self._waiting)

    def for_next_request(self) -> "RequestMedia":
        """For another request of the same job."""
        return RequestMedia(self._limits, self._waiting)

    def begin_render(
        self, attachments: Mapping[str, bytes], image_reader: ImageReader | None
    ) -> None:
        """Makes vLLM's connectors in this task serve this request."""
        self.attachments, self.image_reader, self.image_files = attachments, image_reader, []
        _CURRENT.set(self)

    def is_at_hand(self, url: str) -> bool:
        """Whether the URL can be read with no wait."""
        if url.startswith("attachment:"):
            return url in self.attachments
        return url[:5].lower() == "data:"


def current_media() -> RequestMedia:
    return _CURRENT.get()


@MEDIA_CONNECTOR_REGISTRY.register("tokenside")
class Connector(MediaConnector):
    """vLLM makes one for each message that has media."""

    def load_from_url(self, url: str, media_io: MediaIO, **options: Any) -> Any:
        media = _CURRENT.get()
        if not media.is_at_hand(url):
            raise RuntimeError("vLLM's blocking download would pass by the address guard")
        loader = _loader_for(media, media_io)
        if url.startswith("attachment:"):
            item = loader.load_bytes(media.attachments[url])
        else:
            item = super().load_from_url(url, loader, **options)
        if isinstance(media_io, ImageMediaIO):
            media.image_files.append(item.original_bytes)
        return item

    async def load_from_url_async(self, url: str, media_io: MediaIO, **options: Any) -> Any:
        media = _CURRENT.get()
        if not isinstance(url, str):
            return await super().load_from_url_async(url, media_io)  # Which refuses it.
        if media.is_at_hand(url):
            return self.load_from_url(url, media_io)
        # vLLM checks the scheme, --allowed-media-domains and --allowed-local-media-path, and
        # then asks its connection for the bytes.
        self.connection = _GuardedConnection(media.downloads)
        if not isinstance(media_io, ImageMediaIO):
            return await super().load_from_url_async(url, media_io)
        files, place = media.image_files, len(media.image_files)
        files.append(b"")  # The place is taken before the wait: downloads end in any order.
        image = await super().load_from_url_async(url, _loader_for(media, media_io))
        files[place] = image.original_bytes
        return image


class _GuardedConnection:
    def __init__(self, downloads: Downloads) -> None:
        self._downloads = downloads

    async def async_get_bytes(self, url: str, **_: object) -> bytes:
        return await self._downloads.get(url)


def _loader_for(media: RequestMedia, stock: MediaIO) -> MediaIO:
    if media.image_reader and isinstance(stock, ImageMediaIO):
        return media.image_reader(stock)
    return stock
