"""What a render tells whoever runs it."""

from contextlib import AbstractContextManager, nullcontext
from math import inf

HEAVY = inf
"""For work that never counts as light, such as a media processor's."""


class TooHeavy(BaseException):
    """The render must begin again elsewhere. vLLM would take an `Exception` for bad input."""


class Supervisor:
    """This one allows everything."""

    def expect(self, seconds: float) -> None:
        """Call before work that may take about this long. May raise `TooHeavy`."""

    def waiting(self) -> AbstractContextManager[object]:
        """Be in this while the render waits for the network, and its worker is free."""
        return nullcontext()

    def downloaded(self, size: int) -> None:
        """The request's downloads now hold this many bytes."""

    def memory_capped(self, more_bytes: int) -> AbstractContextManager[object]:
        """Be in this while a library allocates what a file tells it to. It then gets no more."""
        return nullcontext()
