"""What every format gives: a request's body, and what its log says about it."""

import json
from contextlib import suppress
from typing import NamedTuple

from ....core.requests import Api, Json

REQUEST_KEYS = ("messages", "prompt", "input")
FAILED, FROM_THE_GATEWAYS_CACHE = "the call failed", "the gateway's cache answered it"


class BadRecord(ValueError):
    pass


class Record(NamedTuple):
    body: Json
    api: Api | None = None
    """None if only the body's shape can tell."""
    other_names: tuple[object, ...] = ()
    """Of its model, such as a gateway's alias."""
    logged_tokens: int = 0
    """The size of its prompt, if the log has that."""
    left_out: str = ""
    """Why it filled no engine's cache, if the log shows that."""


def parsed(value: object) -> object:
    """Logs often keep JSON as a string."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def as_object(value: object, name: str) -> Json:
    if not isinstance(value := parsed(value), dict):
        raise BadRecord(f"its {name} is not a JSON object")
    return value


def has_a_request(value: object) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint(REQUEST_KEYS)
