"""Keeps the generation service's open calls, and their choices, within its limits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from ..core.errors import Reason, RequestError
from ..core.settings import GenerationSettings


class OpenCalls:
    def __init__(self, settings: GenerationSettings) -> None:
        self._settings = settings
        self._choices: dict[object, int] = {}

    def __len__(self) -> int:
        return len(self._choices)

    @contextmanager
    def one_more(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that reserves the call's number of choices."""
        if len(self) >= self._settings.max_concurrency:
            message = f"{len(self)} calls are open (--max-concurrency). Retry later."
            raise RequestError(message, None, Reason.OVERLOADED)
        self._choices[call := object()] = 0
        try:
            yield partial(self._reserve, call)
        finally:
            del self._choices[call]

    def _reserve(self, call: object, count: int) -> None:
        """Each one that begins holds the server up for a quarter of a millisecond."""
        others = sum(self._choices.values()) - self._choices[call]
        if others and others + count > self._settings.max_choices:
            message = f"{others} choices are being generated (--max-choices). Retry later."
            raise RequestError(message, None, Reason.OVERLOADED)
        self._choices[call] = count
