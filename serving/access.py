"""Who may call: API keys."""

import hmac

from ..core.errors import Reason, RequestError


def check_api_key(keys: tuple[str, ...], authorization: str) -> None:
    scheme, _, given = authorization.partition(" ")
    token = given.encode(errors="replace")
    matches = [hmac.compare_digest(token, key.encode()) for key in keys]
    if not (scheme.lower() == "bearer" and any(matches)):
        raise RequestError(
            'The API key is missing or wrong. Send "Authorization: Bearer KEY".',
            reason=Reason.BAD_API_KEY,
        )
