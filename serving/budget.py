"""One budget for the bytes that a server holds for its clients."""

from ..core.errors import Reason, RequestError
from ..core.settings import MIB

_LARGE_BYTES = MIB
# Large requests leave room for replies. Large replies leave room for small calls, and for the
# replies that are still on their way from the workers.
REQUESTS_SHARE, _REPLIES_SHARE = 5 / 8, 3 / 4


class Budget:
    def __init__(self, limit_bytes: int) -> None:
        self.limit = limit_bytes
        self.held = self.held_by_large = 0
        self.refusals = 0
        self.uncounted = 0
        """What else the process has grown by. Large calls make room for it, up to half."""

    def refusal(self) -> RequestError:
        self.refusals += 1
        return RequestError(
            f"The server is overloaded: its {self.limit / MIB:.0f} MiB for requests and replies "
            "are in use (--max-queue-mb). Retry later, or add replicas.",
            reason=Reason.OVERLOADED,
        )


class Holding:
    """The bytes that one call holds. A lone large call may exceed the budget, or it never fits."""

    __slots__ = ("_budget", "size")

    def __init__(self, budget: Budget) -> None:
        self._budget, self.size = budget, 0

    def resize(self, size: int, is_reply: bool = False) -> None:
        """Raises `RequestError` if there is no room to grow."""
        budget = self._budget
        others = budget.held - self.size
        large_others = budget.held_by_large - (self.size if self.size > _LARGE_BYTES else 0)
        if size > _LARGE_BYTES:
            share = _REPLIES_SHARE if is_reply else REQUESTS_SHARE
            is_alone = not large_others and others <= budget.limit * (1 - _REPLIES_SHARE)
            room = budget.limit * share - min(budget.uncounted, budget.limit / 2)
            fits = others + size <= room or is_alone
        else:
            reserve = budget.limit * (1 - _REPLIES_SHARE)
            fits = others + size <= budget.limit or others - large_others + size <= reserve
        if not fits and others and size > self.size:
            raise budget.refusal()
        self.size, budget.held = size, others + size
        budget.held_by_large = large_others + (size if size > _LARGE_BYTES else 0)
