"""Who may call: API keys."""

import hmac
from collections.abc import Mapping

from ..core.errors import Reason, RequestError


def check_api_key(keys: tuple[str, ...], headers: Mapping[str, str]) -> None:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    # Anthropic's clients send the second.
    given = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    tokens = [one.encode(errors="replace") for one in given if one]
    if not sum(hmac.compare_digest(token, key.encode()) for token in tokens for key in keys):
        raise RequestError(
            'The API key is missing or wrong. Send "Authorization: Bearer KEY".',
            reason=Reason.BAD_API_KEY,
        )
