"""The stock vLLM server of `--engine`, or a Service or router that stands for it."""

import asyncio
import secrets
from collections.abc import Mapping
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from ...core.address import Address
from ...core.engine_match import engine_url
from ...core.errors import FatalError
from ..backends import NOT_READY, Backend

# uvicorn closes an idle connection after 5 s. A request that crossed the closing would be lost.
_IDLE_SECONDS = 2
_CONNECT_SECONDS = 10
_THIS_MACHINE = {"127.0.0.1", "localhost", "0.0.0.0", "::"}
_HEALTH_SECONDS = 10  # A busy engine answers late.


class Engine(Backend):
    def __init__(self, address: str, api_key: str | None, own: Address | None = None) -> None:
        """Call inside the event loop. `api_key` is for the gateway's questions, and `own` is where
        the gateway listens."""
        self._url = engine_url(address, "--engine")
        if self._url.user:
            raise FatalError("--engine takes no name or password in its URL. Use --backend-api-key")
        if own and _leads_to(own, self._url):
            raise FatalError(
                f"--engine is the gateway's own address, {own}. Give it another --port"
            )
        super().__init__("--engine", str(self._url))
        self._key = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS),  # An answer may take hours.
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
        )

    async def send(
        self, method: str, path: str, headers: Mapping[str, str], body: Any, query: str = ""
    ) -> aiohttp.ClientResponse:
        """Closing the reply before its end hangs up on the engine. `query` is already encoded."""
        url = URL(str(self._url).rstrip("/") + path + f"?{query}" * bool(query), encoded=True)
        return await self._session.request(
            method, url, headers=headers, data=body, allow_redirects=False
        )

    async def ask(self, path: str, body: bytes | None = None) -> tuple[int, Any]:
        """The status and the JSON, if there is any. Raises `aiohttp.ClientError` or `OSError`."""
        headers = self._key | {
            "Content-Type": "application/json",
            "X-Request-Id": f"tokenside-probe-{secrets.token_hex(8)}",
            "Connection": "close",  # So that a Service gives each question to an engine anew.
        }
        async with await self.send("POST" if body else "GET", path, headers, body) as reply:
            try:
                return reply.status, msgspec.json.decode(await reply.read())
            except ValueError:
                return reply.status, None

    async def close(self) -> None:
        await self._session.close()

    async def _find_problem(self) -> str | None:
        try:
            async with asyncio.timeout(_HEALTH_SECONDS):
                status, _ = await self.ask("/health")
        except aiohttp.ClientSSLError:
            return "fails the TLS handshake. SSL_CERT_FILE names the authorities to trust"
        except (aiohttp.ClientConnectorError, TimeoutError):
            return "cannot be reached"
        except (aiohttp.ClientError, OSError):
            return "gives no HTTP reply. Is it a gRPC address, or does it want https?"
        return NOT_READY if status >= 500 else None  # A router may lack that route.


def _leads_to(listener: Address, url: URL) -> bool:
    hosts = {listener.host, url.host}
    return listener.port == url.port and (len(hosts) == 1 or hosts <= _THIS_MACHINE)
