"""What the read stage gives the later ones."""

from typing import TYPE_CHECKING, Any

import msgspec

from ...core.requests import Payload
from .memory.conversation_cache import NO_TRAIL, Trail
from .memory.plain_data import copied

if TYPE_CHECKING:
    from ..upstream.calls.paused_call import PromptSpec
    from ..upstream.calls.validated_settings import Settled
    from ..upstream.conversations.messages import Message


class Parsed(msgspec.Struct):
    body: Any
    """vLLM's request model. If there are `messages`, it has only a stand-in for them."""
    payload: Payload
    may_wait: bool
    """Whether some of its media has to be fetched."""
    trail: Trail = NO_TRAIL
    messages: "list[Message]" = []
    """The conversation as chat messages, if the `history` path read it."""
    settled: "Settled | None" = None
    """With those, what vLLM made of the rest."""

    has_odd_settings: bool = False
    """Whether they hold half of a surrogate pair, which vLLM refuses if its reply repeats it."""

    @property
    def cache_salt(self) -> str | None:
        """`/tokenize` has no such field, but lets a body carry one."""
        salt = getattr(self.body, "cache_salt", None)
        return salt if type(salt) is str else None

    def plain_messages(self, spec: "PromptSpec") -> list[Any]:
        """For a stage's stock form."""
        return [copied(message.fresh()) for message in self.messages] or spec.inputs
