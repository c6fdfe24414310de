"""What one render may use, and the record of how it went."""

from collections.abc import Callable, Set
from typing import Any, TypeVar

import msgspec

from ...core.errors import RequestError
from ...core.fast_paths import StepAside
from ...core.results import Report
from ..media.connector import RequestMedia

T = TypeVar("T")


class Run(msgspec.Struct):
    paths: Set[str]
    """The fast paths that may be used."""
    media: RequestMedia
    report: Report = msgspec.field(default_factory=Report)
    faults: list[tuple[str, Exception]] = []
    """Each fast path that raised, with its exception. It is at fault if the request renders."""

    def attempt(self, path: str, fast_form: Callable[..., T | None], *arguments: Any) -> T | None:
        """The fast form's answer, or None if the stock form has to give it."""
        if path not in self.paths:
            return None
        with self.attempting(path):
            if (answer := fast_form(*arguments)) is not None:
                self.used(path)
            return answer
        return None

    def attempting(self, path: str) -> "Attempt":
        """Ends the block early, and records why, if the fast path steps aside or raises."""
        return Attempt(self, path)

    def used(self, path: str) -> None:
        if path not in self.report.fast_paths:
            self.report.fast_paths.append(path)

    def stepped_aside(self, path: str, reason: str) -> None:
        self.report.fallbacks.append((path, reason))


class Attempt(msgspec.Struct):
    run: Run
    path: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if isinstance(error, RequestError) or not isinstance(error, Exception):
            return False
        if isinstance(error, StepAside):
            self.run.stepped_aside(self.path, str(error))
        else:  # If the request is to blame, the stock form will raise too.
            self.run.faults.append((self.path, error))
        return True
