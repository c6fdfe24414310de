"""What the read stage gives the later ones."""

from dataclasses import dataclass
from typing import Any

from ...core.requests import Json, Payload


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class KnownMessage:
    """The same object comes back with every request that repeats the message's bytes."""

    json: Any
    """Its bytes."""
    validated: Json
    """As vLLM's request model holds it."""
    parts: int
    """Towards `--max-parts`."""


@dataclass(frozen=True, slots=True)
class Parsed:
    body: Any
    """vLLM's request model."""
    payload: Payload
    may_wait: bool
    """Whether some of its media has to be fetched."""
    known_messages: list[KnownMessage] | None = None
    """One for each message, if the `history` path read the body."""
