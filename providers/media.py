"""How vLLM gets a request's media: inline bytes, guarded downloads, and headers for pixels."""

from pathlib import Path
from typing import Any, NoReturn

import pybase64
from vllm.config import ModelConfig
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector, MediaIO

from ..core.requests import Json
from .download import download
from .fast.image_header import HeaderImageIO
from .run import CURRENT


@MEDIA_CONNECTOR_REGISTRY.register("tokenside")
class Connector(MediaConnector):
    """vLLM makes one for each message that has media."""

    async def fetch_image_async(self, image_url: str, *, image_mode: str | None = "RGB") -> Any:
        run = CURRENT.get()
        place = len(run.images)  # Taken before the wait: downloads end in any order.
        run.images.append(b"")
        image_io = self._image_io(image_mode)
        if "image_layout" in run.paths:
            image_io = HeaderImageIO(image_io, run)
        image = await self.load_from_url_async(image_url, image_io)
        run.images[place] = image.original_bytes
        return image

    def load_from_url(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError("vLLM's blocking loader would pass by the address guard")

    async def load_from_url_async(self, url: str, media_io: MediaIO, **_: object) -> Any:
        run = CURRENT.get()
        scheme = url[:8].lower()
        if scheme.startswith("inline:") and url in run.inline:
            return media_io.load_bytes(run.inline[url].data)
        if scheme.startswith("data:"):
            return self._load_data_url(url, media_io)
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
    inline = CURRENT.get().inline
    connector = Connector(
        allowed_local_media_path=config.allowed_local_media_path,
        allowed_media_domains=config.allowed_media_domains,
    )
    for message in body["messages"]:
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            for key in {"image_url", "audio_url"}.intersection(part if type(part) is dict else ()):
                holder, name = (part[key], "url") if isinstance(part[key], dict) else (part, key)
                url = holder.get(name)
                if isinstance(url, str) and url and not url.startswith("data:"):
                    data = await connector.load_from_url_async(url, _AsBytes())
                    mime_type = inline[url].mime_type if url in inline else ""
                    # Any type of the right kind will do: the bytes decide how they are read.
                    mime_type = mime_type or ("image/png" if key == "image_url" else "audio/wav")
                    holder[name] = f"data:{mime_type};base64,{pybase64.b64encode_as_string(data)}"
