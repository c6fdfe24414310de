"""What the read stage gives the later stages."""

from typing import TYPE_CHECKING, Any

import msgspec

from ...core.requests import Payload
from .memory.conversation_cache import NOT_CACHED, CachedConversation
from .memory.plain_data import copied

if TYPE_CHECKING:
    from ..upstream.calls.paused_call import PromptSpec
    from ..upstream.calls.validated_settings import ValidatedSettings
    from ..upstream.conversations.messages import Message


class Parsed(msgspec.Struct):
    """A request is read either whole, into `body`, or as `messages` and `validated` settings."""

    request_model: Any
    """An instance of vLLM's request model, from which to read any field but the messages."""
    payload: Payload
    may_wait: bool
    """Whether some of the request's media has to be fetched."""
    body: Any = None
    """vLLM's request model of the whole body. None if the `history` fast path read the request."""
    messages: "list[Message]" = []
    """The conversation as chat messages, if `history` read the request."""
    validated: "ValidatedSettings | None" = None
    """What vLLM made of the settings, if `history` read the request."""
    cached: CachedConversation = NOT_CACHED
    has_odd_settings: bool = False
    """Whether a setting holds half of a surrogate pair. vLLM refuses a reply that repeats one."""

    @property
    def cache_salt(self) -> str | None:
        """`/tokenize` has no such field, but lets a body carry one."""
        salt = getattr(self.request_model, "cache_salt", None)
        return salt if type(salt) is str else None

    @property
    def truncates(self) -> bool:
        fields = vars(self.request_model)
        return (
            fields.get("truncation", "disabled") != "disabled"
            or fields.get("truncate_prompt_tokens") is not None
        )

    def messages_for_vllm(self, spec: "PromptSpec") -> list[Any]:
        """The chat messages, in a copy that vLLM may change."""
        return [copied(message.fresh()) for message in self.messages] or spec.inputs
