"""Remembers the chat messages that vLLM makes of Anthropic messages and Responses items."""

from itertools import chain

from ....upstream.conversations.messages import ChatSchema, Message, ResponsesSchema
from ...memory.conversation_cache import CachedConversation
from ...memory.memo import Memo


def as_chat(
    schema: ChatSchema, items: list[Message], system: object, cached: CachedConversation
) -> list[Message]:
    """`system` is the body's system prompt, if its API has a field for it."""
    if not (schema.system_key or (isinstance(schema, ResponsesSchema) and schema.converts)):
        return items
    with Memo(cached, as_chat) as memo:
        if isinstance(schema, ResponsesSchema):
            groups = memo.each(schema.groups(items), lambda group: _weighed(schema.convert(group)))
        else:
            groups = [item.as_chat for item in items]
            if text := schema.system_text(system, items):
                groups.insert(0, memo.one(text, lambda one: _weighed(schema.system_message(one))))
    return list(chain.from_iterable(groups))


def _weighed(messages: list[Message]) -> tuple[list[Message], int]:
    return messages, sum([message.weight for message in messages])
