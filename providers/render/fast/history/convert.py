"""Remembers the chat messages that vLLM makes of Anthropic messages and Responses items."""

from itertools import chain
from operator import attrgetter

from .....core.json_text import read_object
from .....core.settings import Limits
from ....upstream.conversations.messages import ChatSchema, Message, ResponsesSchema
from ...memory.conversation_cache import CachedConversation
from ...memory.memo import Memo

_as_chat = attrgetter("as_chat")


class Converter:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    def as_chat(
        self, schema: ChatSchema, items: list[Message], system: bytes, cached: CachedConversation
    ) -> list[Message]:
        """`system` is the JSON of the body's system prompt, if its API has a field for it."""
        if isinstance(schema, ResponsesSchema) and schema.converts:
            memo = Memo(cached, self)
            groups = memo.each(schema.groups(items), lambda group: _weighed(schema.convert(group)))
        elif schema.system_key:
            memo, groups = Memo(cached, self), list(map(_as_chat, items))
            given = read_object(b'{"a":%s}' % (system or b"null"), "body", self._limits)["a"]
            if text := schema.system_text(given, items):
                groups.insert(0, memo.one(text, lambda one: _weighed(schema.system_message(one))))
        else:
            return items
        memo.keep()
        return list(chain.from_iterable(groups))


def _weighed(messages: list[Message]) -> tuple[list[Message], int]:
    return messages, sum([message.weight for message in messages])
