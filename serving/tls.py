"""TLS and client certificates, for both transports, from files that may be replaced."""

import asyncio
import logging
import ssl
from pathlib import Path

import grpc

from ..core.errors import FatalError
from ..core.settings import ServerSettings

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1


def has_tls(settings: ServerSettings) -> bool:
    if not settings.ssl_certfile and (settings.ssl_keyfile or settings.ssl_ca_certs):
        raise FatalError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile")
    return bool(settings.ssl_certfile)


class Tls:
    def __init__(self, settings: ServerSettings) -> None:
        self._certificate = settings.ssl_certfile or ""
        self._key = settings.ssl_keyfile or self._certificate
        self._authorities = settings.ssl_ca_certs
        self._names = [*filter(None, (self._key, self._certificate, self._authorities))]
        try:
            self._load(self._read())
        except OSError as error:
            names = ", ".join(dict.fromkeys(self._names))
            raise FatalError(f"cannot load the TLS files ({names}): {error}") from None
        self.for_http = self._context
        self.for_grpc = grpc.dynamic_ssl_server_credentials(
            self._configuration, lambda: self._configuration, bool(self._authorities)
        )
        if settings.enable_ssl_refresh:
            self.for_http.sni_callback = self._use_newest_context

    async def follow_files(self) -> None:
        """New connections get the new certificates. Until those load, the old ones serve."""
        last_seen = self._contents
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            try:
                contents = self._read()
            except OSError:  # They are being replaced.
                continue
            if contents != last_seen:
                last_seen = contents
                try:
                    self._load(contents)
                    log.info("Loaded the new TLS files")
                except OSError as error:
                    log.warning("The new TLS files cannot be loaded, so the old stay: %s", error)

    def _read(self) -> list[bytes]:
        return [Path(name).read_bytes() for name in self._names]

    def _load(self, contents: list[bytes]) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._certificate, self._key, password=b"")
        if self._authorities:
            context.load_verify_locations(self._authorities)
            context.verify_mode = ssl.CERT_REQUIRED
        key, certificate, *authorities = self._contents = contents
        self._context = context
        self._configuration = grpc.ssl_server_certificate_configuration(
            [(key, certificate)], *authorities
        )

    def _use_newest_context(self, connection: ssl.SSLObject, _name: object, _old: object) -> None:
        connection.context = self._context
