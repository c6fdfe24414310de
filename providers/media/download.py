"""Downloads media within the limits, and only from public addresses unless told otherwise."""

import asyncio
import socket
from collections.abc import Coroutine
from functools import cache
from math import ceil

import aiohttp
from vllm import envs
from yarl import URL

from ...core.errors import Reason, RequestError
from ...core.network import is_public
from ...core.settings import MIB, Limits
from ...core.supervision import Supervisor

_MAX_REDIRECTS = 5
_TICK_SECONDS = 0.05


class Downloads:
    """One request's. Each URL is fetched once, so a second render sees the same bytes."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.files: dict[str, bytes] = {}
        self.seconds_waited = 0.0
        self._received_bytes = 0

    def add_files(self, files: dict[str, bytes]) -> None:
        """Those that another worker has fetched for this request."""
        self.files |= files
        self._received_bytes += sum(map(len, files.values()))

    async def get(self, url: str, allowed_hosts: list[str], supervisor: Supervisor) -> bytes:
        """With no `allowed_hosts`, any public host is allowed."""
        if url not in self.files:
            try:
                with supervisor.waiting():
                    fetching = self._fetch(URL(url), allowed_hosts, supervisor)
                    self.files[url] = await self._in_time(fetching)
            except (aiohttp.ClientError, OSError, ValueError) as error:
                raise _failed(f"{type(error).__name__}: {error}") from None
        return self.files[url]

    async def _in_time(self, fetching: Coroutine[None, None, bytes]) -> bytes:
        """Counts ticks, since the host is not to blame while this worker renders something else."""
        task, seconds = asyncio.create_task(fetching), self._limits.media_timeout
        try:
            for _ in range(ceil(seconds / _TICK_SECONDS)):
                if (await asyncio.wait([task], timeout=_TICK_SECONDS))[0]:
                    return task.result()
                self.seconds_waited += _TICK_SECONDS
        finally:
            task.cancel()
        raise _failed(f"no full answer in {seconds:g} s (--media-timeout)")

    async def _fetch(self, url: URL, allowed_hosts: list[str], supervisor: Supervisor) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            # vLLM checks only the first URL.
            if allowed_hosts and url.raw_host and url.raw_host not in allowed_hosts:
                message = f"A media URL leads to {url.host}, outside --allowed-media-domains."
                raise RequestError(message, "image_url", Reason.MEDIA_REFUSED)
            session = _session(url.host not in self._limits.allow_private_media_hosts)
            try:
                response = await session.get(url, allow_redirects=False)
            except _NotPublic:
                raise RequestError(
                    f"The media host {url.host} is not at a public address. Send the file inline, "
                    "or name the host in --allow-private-media-hosts.",
                    "image_url",
                    Reason.MEDIA_REFUSED,
                ) from None
            async with response:
                if response.status // 100 == 2:
                    return await self._read(response, supervisor)
                location = response.headers.get("Location")
                if not (response.status // 100 == 3 and location):
                    raise _failed(f"HTTP {response.status} from {url.host}")
                if not envs.VLLM_MEDIA_URL_ALLOW_REDIRECTS:
                    raise _failed("it redirects, and VLLM_MEDIA_URL_ALLOW_REDIRECTS is off")
                url = url.join(URL(location))
        raise _failed(f"more than {_MAX_REDIRECTS} redirects")

    async def _read(self, response: aiohttp.ClientResponse, supervisor: Supervisor) -> bytes:
        check_media_size(self._received_bytes + (response.content_length or 0), self._limits)
        chunks = []
        async for chunk in response.content.iter_chunked(MIB):
            self._received_bytes += len(chunk)
            check_media_size(self._received_bytes, self._limits)
            supervisor.downloaded(self._received_bytes)
            chunks.append(chunk)
        return b"".join(chunks)


def check_media_size(size: int, limits: Limits) -> None:
    if size > limits.max_media_mb * MIB:
        raise RequestError(
            f"The request's media URLs hold more than {limits.max_media_mb:g} MiB. "
            "Send smaller files, or raise --max-media-mb.",
            "image_url",
            Reason.LIMIT_EXCEEDED,
        )


class _NotPublic(Exception):
    pass


def _public_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    # This sees the very address that is about to be dialled, so no second lookup can change it.
    family, kind, protocol, _, (host, *_) = address
    if not is_public(str(host)):
        raise _NotPublic
    return socket.socket(family, kind, protocol)


@cache
def _session(guarded: bool) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(
        socket_factory=_public_socket if guarded else None,
        happy_eyeballs_delay=None,
        limit=0,  # The front bounds waiting requests. A limit here would let one host starve all.
    )
    # No proxy from the environment: it would hide the address from the guard.
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(),  # None of aiohttp's own.
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": "tokenside"},
    )


def _failed(why: str) -> RequestError:
    return RequestError(
        f"Could not fetch a media URL: {why}.",
        "image_url",
        Reason.MEDIA_FETCH_FAILED,
        kind="UnprocessableEntityError",
    )
