"""The state of one render, which vLLM's calls into our subclasses find in a context variable."""

from collections.abc import Callable, Mapping, Set
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..core.requests import Payload
from ..core.results import Report
from ..core.settings import Limits

if TYPE_CHECKING:
    from .fast.history import Entry


class StepAside(Exception):
    """A fast path is not sure of the exact answer. The argument is a label for the metrics."""


@dataclass(slots=True)
class Run:
    limits: Limits
    paths: Set[str]
    """The fast paths that may be used."""
    report: Report = field(default_factory=Report)
    waiting: Callable[[], AbstractContextManager[object]] = nullcontext
    """Entered while the render waits for the network, and its worker is free."""
    inline: Mapping[str, bytes] = field(default_factory=dict)
    payload: Payload = "none"
    history: list["Entry"] = field(default_factory=list)
    """One for each message, if the `history` path has read the body."""
    tools_text: bytes = b""
    tools: list[object] | None = None
    """What that path made of the same `tools_text` before."""
    has_uuids: bool = False
    may_wait: bool = False
    images: list[bytes] = field(default_factory=list)
    """The request's image files, in order."""
    downloads: dict[str, bytes] = field(default_factory=dict)
    """By URL, so that a second try on the stock path sees the same bytes."""
    downloaded_bytes: int = 0

    def used(self, path: str) -> None:
        if path not in self.report.fast_paths:
            self.report.fast_paths.append(path)

    def stepped_aside(self, path: str, reason: str) -> None:
        self.report.fallbacks.append((path, reason))


CURRENT: ContextVar[Run] = ContextVar("run")
