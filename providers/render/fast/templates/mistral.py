"""Mistral's encoder, which converts each message, checks each tool and tokenizes each text once."""

from collections.abc import Callable
from sys import getsizeof
from typing import Any

from vllm.renderers.online_renderer import OnlineRenderer

from .....core.packed_ids import PackedIds, pack
from .....core.requests import Json
from .....core.weigh import weigh
from ....upstream.conversation import Conversation
from ....upstream.forms import Message
from ....upstream.mistral import MistralCalls
from ....upstream.paused_call import PromptSpec
from ...memory.compare import exact_bytes
from ...memory.memo import Memo
from ...parsed import Parsed


class MistralTemplate:
    def __init__(self, online: OnlineRenderer) -> None:
        self._calls = MistralCalls(online.renderer)

    def render(self, spec: PromptSpec, _: Conversation | None, parsed: Parsed) -> Json | None:
        if not (parsed.messages and (params := spec.chat_params)) or parsed.may_wait:
            return None
        calls, memo = self._calls, Memo(parsed.trail, self)
        texts: list[bytes] = []

        def convert(message: Message) -> tuple[Any, int]:
            converted = calls.convert(message.fresh())
            return converted, weigh(message.value, converted) - message.weight

        def tokenize(text: str) -> tuple[bytes, int]:
            ids = pack(calls.tokenize(text))
            return ids, len(ids) + getsizeof(text)

        def stand_in_for(text: str) -> int:
            """A negative ID, so that no text's tokens become Python objects on the way."""
            texts.append(memo.one(text, tokenize))
            return -len(texts)

        def check_tools(check: Callable[[], None]) -> None:
            # mistral_common holds each tool's schema against the whole of JSON Schema's own.
            def checked(key: object) -> tuple[None, int]:
                check()
                return None, getsizeof(key)

            memo.one(exact_bytes(params.chat_template_kwargs.get("tools")) or object(), checked)

        request = calls.request(params, parsed.messages[-1].fresh())
        converted = memo.each(parsed.messages, convert)
        ids = calls.encode(request, converted, stand_in_for, check_tools)
        memo.keep()
        data = b"".join([texts[-1 - one] if one < 0 else one.to_bytes(4, "little") for one in ids])
        return {"prompt_token_ids": PackedIds(data)}
