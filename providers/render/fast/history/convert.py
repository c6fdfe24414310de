"""Remembers the chat messages that vLLM makes of Anthropic messages and Responses items."""

from itertools import chain

from .....core.json_text import read_object
from .....core.settings import Limits
from .....core.weigh import weigh
from ....upstream.forms import Form, Message
from ...memory.memo import Memo
from ...memory.trails import Trail


class Converter:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    def as_chat(
        self, form: Form, items: list[Message], system: bytes, trail: Trail
    ) -> list[Message]:
        """`system` is the JSON of the body's system prompt, if the form has a field for it."""
        if not form.converts:
            return items

        def convert(group: tuple[Message, ...]) -> tuple[list[Message], int]:
            messages = form.convert(group)
            return messages, sum([message.weight for message in messages])

        def system_message(text: str) -> tuple[list[Message], int]:
            return form.system_message(text), weigh(text)

        memo = Memo(trail, self)
        groups = memo.each(form.groups(items), convert)
        if form.system_key:
            given = read_object(b'{"a":%s}' % (system or b"null"), "body", self._limits)["a"]
            if text := form.system_text(given, items):
                groups.insert(0, memo.one(text, system_message))
        memo.keep()
        return list(chain.from_iterable(groups))
