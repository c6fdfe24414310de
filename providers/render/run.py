"""What one render may use, and the record of how it went."""

from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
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
    """The fast paths that raised. Each is a bug of ours, unless vLLM refuses the request too."""
    count_limit: float | None = None
    """None, unless the prompt is only counted. It may then pass the context, up to this length."""
    may_truncate: bool = True
    """If False, the read stage raises `Truncates` for a request that asks for truncation."""

    def attempt(self, path: str, fast: Callable[..., T | None], *arguments: Any) -> T | None:
        """What `fast` gives, or None if stock vLLM has to answer."""
        if path not in self.paths:
            return None
        with self.attempting(path):
            if (answer := fast(*arguments)) is not None:
                self.used(path)
            return answer
        return None

    @contextmanager
    def attempting(self, path: str) -> Iterator[None]:
        """Ends the block early, and records why, if the fast path steps aside or raises."""
        try:
            yield
        except RequestError:
            raise
        except StepAside as reason:
            self.stepped_aside(path, str(reason))
        except Exception as error:  # If the request is to blame, stock vLLM will raise too.
            self.faults.append((path, error))

    def used(self, path: str) -> None:
        if path not in self.report.fast_paths:
            self.report.fast_paths.append(path)

    def stepped_aside(self, path: str, reason: str) -> None:
        self.report.fallbacks.append((path, reason))
