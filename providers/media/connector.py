"""How vLLM gets a request's media: attached bytes, guarded downloads, and headers for pixels."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.multimodal.media import (
    MEDIA_CONNECTOR_REGISTRY,
    ImageMediaIO,
    MediaConnector,
    MediaIO,
    VideoMediaIO,
)

from ...core.errors import RequestError
from ...core.limits import past_limit
from ...core.settings import Limits
from ...core.supervision import HEAVY, Supervisor
from ..upstream.media.unread_file import FRAME_LIST_HEAD, FRAME_LIST_TYPE, File, UnreadFile, load
from ..upstream.stock.refusals import blaming_the_request
from ..upstream.stock.threadless import run_threadless
from .decoding_limits import check_before_decoding
from .download import Downloads
from .image_files import pixel_count

FOLLOWS = {
    "stock": [
        "vllm.multimodal.media.connector:MediaConnector.load_from_url",
        "vllm.multimodal.media.connector:MediaConnector.load_from_url_async",
    ],
}

Readers = dict[str, Callable[[Any], MediaIO]]
"""By modality, what gives the loader to use in place of vLLM's."""

_LONGEST_NAME = 200
_SECONDS_A_PIXEL = 3e-8
# vLLM builds connectors deep inside its own calls, and passes them nothing of ours.
_CURRENT: ContextVar["RequestMedia"] = ContextVar("media")


class RequestMedia:
    """Where one request's media comes from, and which files were read for it."""

    def __init__(self, limits: Limits, supervisor: Supervisor | None = None) -> None:
        self.limits, self.supervisor = limits, supervisor or Supervisor()
        self.attachments: Mapping[str, bytes] = {}
        self.readers: Readers = {}
        self.cache_salt: str | None = None
        self.files = defaultdict[str, list[Any]](list)
        """Each `File` of an "image", a "video" or an "audio", in the order of the messages."""
        self.uuids: dict[str, list[str | None]] = {}
        """By modality, if any of its items has one."""

    @cached_property
    def downloads(self) -> Downloads:
        return Downloads(self.limits)

    def for_next_request(self) -> "RequestMedia":
        """For another request of the same job."""
        return RequestMedia(self.limits, self.supervisor)

    def begin_render(self, attachments: Mapping[str, bytes], readers: Readers | None) -> None:
        """Makes vLLM's connectors in this task serve this request."""
        self.attachments, self.readers, self.uuids = attachments, readers or {}, {}
        self.files.clear()
        _CURRENT.set(self)

    def before_decoding(self, pixels: int) -> None:
        limits = self.limits
        if limits.max_decoded_pixels < pixels <= limits.max_image_pixels:  # Beyond, vLLM refuses.
            what = f"An image of {pixels} pixels would have to be decoded"
            what += f", and the limit is {limits.max_decoded_pixels}"
            raise past_limit(what, "--max-decoded-pixels", "image_url")
        self.supervisor.expect(pixels * _SECONDS_A_PIXEL)

    def decode(self, item: UnreadFile, budget: Any) -> Any:
        """What vLLM's loader makes of a clip or a sound, if that is within the limits."""
        check_before_decoding(item.modality, item.file, self.limits, self.supervisor)
        with blaming_the_request():
            return item.decoded(budget)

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
        loader, kind = _loader_for(media, media_io), _kind_of(media_io)
        # vLLM puts the head of a data URL before the `data` of an `input_audio` part.
        name = url.rpartition(",")[2] if kind == "audio" and len(url) < _LONGEST_NAME else url
        file = media.attachments.get(name) if name.startswith("attachment:") else None
        # Or the stock path would be tried too, and decode all the files before this one.
        with blaming_the_request():
            item = super().load_from_url(url, loader) if file is None else loader.load_bytes(file)
        media.files[kind].append(item.original_bytes if kind == "image" else loader.file)
        return item

    async def load_from_url_async(self, url: str, media_io: MediaIO, **options: Any) -> Any:
        media = _CURRENT.get()
        if not isinstance(url, str):
            return await super().load_from_url_async(url, media_io)  # Which refuses it.
        if media.is_at_hand(url):
            return self.load_from_url(url, media_io)
        files, loader = media.files[_kind_of(media_io)], _loader_for(media, media_io)
        place = len(files)
        files.append(b"")  # The place is taken before the wait: downloads end in any order.
        files[place] = await self.fetch_bytes(url)
        with blaming_the_request():
            return loader.load_bytes(files[place])

    async def fetch_bytes(self, url: str) -> bytes:
        """vLLM checks the scheme, --allowed-media-domains and --allowed-local-media-path."""
        media = _CURRENT.get()
        if url in media.attachments:
            return media.attachments[url]
        self.connection = _GuardedConnection(media, self.allowed_media_domains)
        with blaming_the_request():
            return await super().load_from_url_async(url, _AsBytes())


def downloads_are_guarded(limits: Limits) -> bool:
    """True, or else it raises: vLLM must download through `Downloads`, which has the guard."""

    async def fetch() -> bytes:
        media, url = RequestMedia(limits), f"http://127.0.0.1:0/{secrets.token_hex()}"
        media.downloads.add_files({url: b"guarded"})  # So nothing is sent, if the guard is used.
        media.begin_render({}, None)
        return await MEDIA_CONNECTOR_REGISTRY.load(envs.VLLM_MEDIA_CONNECTOR).fetch_bytes(url)

    if run_threadless(fetch()) != b"guarded":
        raise RuntimeError("vLLM's downloads would pass by the address guard")
    return True


class _GuardedConnection:
    def __init__(self, media: RequestMedia, allowed_hosts: list[str]) -> None:
        self._media, self._allowed_hosts = media, allowed_hosts

    async def async_get_bytes(self, url: str, **_: object) -> bytes:
        return await self._media.downloads.get(url, self._allowed_hosts, self._media.supervisor)


class FileIO(MediaIO):
    """Reads base64 and files with vLLM's code for images, so that its errors are refusals."""

    load_base64 = ImageMediaIO.load_base64
    load_file = ImageMediaIO.load_file


class _AsBytes(FileIO):
    def load_bytes(self, data: bytes) -> bytes:
        return data

    def load_file(self, filepath: Path) -> bytes:
        try:
            return filepath.read_bytes()
        except OSError as error:
            raise RequestError(f"A media file cannot be read: {error.strerror}.") from None


class DecodingImageIO(FileIO):
    """vLLM's loader, within the limits."""

    def __init__(self, loader: ImageMediaIO, media: RequestMedia) -> None:
        self._loader, self._media = loader, media

    def load_bytes(self, data: bytes) -> Any:
        self._media.before_decoding(pixel_count(data))
        return self._loader.load_bytes(data)


class UnreadIO(FileIO):
    """Loads one clip or sound, and leaves it undecoded."""

    file: File

    def __init__(self, loader: MediaIO) -> None:
        self._loader = loader

    def load_base64(self, media_type: str, data: str) -> Any:
        if media_type.lower() == FRAME_LIST_TYPE and isinstance(self._loader, VideoMediaIO):
            return self.load_bytes(FRAME_LIST_HEAD + data)
        return super().load_base64(media_type, data)

    def load_bytes(self, data: File) -> Any:
        self.file = data
        return UnreadFile(_kind_of(self._loader), data, self._loader)


class _DecodingIO(UnreadIO):
    """vLLM's loader of a clip or a sound, within the limits."""

    def load_bytes(self, data: File) -> Any:
        self.file, media = data, _CURRENT.get()
        media.supervisor.expect(HEAVY)
        check_before_decoding(_kind_of(self._loader), data, media.limits, media.supervisor)
        return load(self._loader, data)


def _loader_for(media: RequestMedia, stock: MediaIO) -> Any:
    if reader := media.readers.get(kind := _kind_of(stock)):
        return reader(stock)
    return DecodingImageIO(stock, media) if kind == "image" else _DecodingIO(stock)


def _kind_of(loader: MediaIO) -> str:
    if isinstance(loader, ImageMediaIO):
        return "image"
    return "video" if isinstance(loader, VideoMediaIO) else "audio"
