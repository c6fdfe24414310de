"""Who may call: TLS, client certificates and API keys."""

import hmac
import ssl
from pathlib import Path

import grpc

from ..core.errors import FatalError, Reason, RequestError
from ..core.settings import ServerSettings


def check_api_key(keys: tuple[str, ...], authorization: str) -> None:
    scheme, _, given = authorization.partition(" ")
    token = given.encode(errors="replace")
    matches = [hmac.compare_digest(token, key.encode()) for key in keys]
    if not (scheme.lower() == "bearer" and any(matches)):
        raise RequestError(
            'The API key is missing or wrong. Send "Authorization: Bearer KEY".',
            reason=Reason.BAD_API_KEY,
        )


def tls(settings: ServerSettings) -> tuple[ssl.SSLContext, grpc.ServerCredentials] | None:
    """The same certificates in the forms that the HTTP and gRPC servers take."""
    certificate, authorities = settings.ssl_certfile, settings.ssl_ca_certs
    if not certificate:
        if settings.ssl_keyfile or authorities:
            raise FatalError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile")
        return None
    key = settings.ssl_keyfile or certificate
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password=b"")
        if authorities:
            context.load_verify_locations(authorities)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        files = ", ".join(dict.fromkeys(filter(None, (certificate, key, authorities))))
        raise FatalError(f"cannot load the TLS files ({files}): {error}") from None
    return context, grpc.ssl_server_credentials(
        [(Path(key).read_bytes(), Path(certificate).read_bytes())],
        root_certificates=Path(authorities).read_bytes() if authorities else None,
        require_client_auth=bool(authorities),
    )
