"""Mistral's encoder, which takes each of its steps once for each message, text or list of tools."""

from collections.abc import Callable, Hashable
from sys import getsizeof
from typing import Any

from vllm.renderers.online_renderer import OnlineRenderer

from .....core.packed_ids import PackedIds
from .....core.requests import Json
from .....core.weigh import weigh
from ....upstream.calls.paused_call import PromptSpec
from ....upstream.conversations.conversation import Conversation
from ....upstream.conversations.messages import Message
from ....upstream.encoders.mistral import MistralCalls
from ...long_text import PromptEncoder, context_of
from ...memory.memo import Memo
from ...memory.plain_data import exact_bytes
from ...parsed import Parsed
from ...run import Run


class MistralTemplate:
    def __init__(self, online: OnlineRenderer) -> None:
        self._calls = MistralCalls(online.renderer)

    def render(
        self, spec: PromptSpec, _: Conversation | None, parsed: Parsed, run: Run
    ) -> Json | None:
        if not (parsed.messages and (params := spec.chat_params)) or parsed.may_wait:
            return None
        calls, memo = self._calls, Memo(parsed.cached, self)

        def convert(message: Message) -> tuple[Any, int]:
            converted = calls.convert(message.fresh())
            return converted, max(weigh(message.value, converted) - message.weight, 0)

        def build_request(_: object) -> tuple[Any, int]:
            made = calls.request(params, last.fresh())
            return (made, params), weigh(made)  # While `params` is held, no other gets its ID.

        # vLLM reads only the last message's role, unless that is an answer to be continued.
        last = parsed.messages[-1]
        role = last.value.get("role") if type(last.value) is dict else None
        key = "request", id(params), role if role in ("user", "tool") else last
        texts = PromptEncoder(
            calls.tokenize, context_of(spec.tokenize_params), run.media, run.count_limit
        )
        steps = _RememberedSteps(texts, memo, params.chat_template_kwargs.get("tools"))
        with memo:
            request, _params = memo.one(key, build_request)
            ids = steps.expand(calls.encode(request, memo.each(parsed.messages, convert), steps))
        run.report.caches.append(("template", *memo.hits_and_misses()))
        return {"prompt_token_ids": PackedIds(ids)}


class _RememberedSteps:
    """A negative ID stands for a chunk of tokens, so that they never become Python objects.

    A value whose key holds an object's ID also holds the object, so that no other gets that ID.
    """

    def __init__(self, texts: PromptEncoder, memo: Memo, tools: object) -> None:
        self._texts, self._memo, self._tools = texts, memo, tools
        self._chunks: list[bytes] = []

    def expand(self, ids: list[int]) -> bytes:
        chunks = self._chunks
        return b"".join([chunks[-1 - one] if one < 0 else one.to_bytes(4, "little") for one in ids])

    def text(self, text: str) -> list[int]:
        def tokenize(_: str) -> tuple[bytes, int]:
            ids = self._texts.encode(text)
            return ids, len(ids) + getsizeof(text)

        return self._as_chunk_id(self._memo.one(text, tokenize))

    def message(self, message: Any, place: Hashable, encode: Callable[[], list[int]]) -> list[int]:
        def encoded(_: object) -> tuple[tuple[bytes, Any], int]:
            ids = self.expand(encode())
            return (ids, message), len(ids)

        return self._as_chunk_id(self._memo.one(("message", id(message), place), encoded)[0])

    def neighbours(
        self, messages: list[Any], call_ids: list[str], merge: Callable[[], list[Any]]
    ) -> list[Any]:
        def merged(_: object) -> tuple[tuple[list[Any], list[Any]], int]:
            made = merge()
            return (made, messages.copy()), weigh(made)

        return self._memo.one(("neighbours", *map(id, messages), *call_ids), merged)[0]

    def tools(self, check: Callable[[], None]) -> None:
        """mistral_common holds each tool's schema against the whole of JSON Schema's own."""

        def checked(key: object) -> tuple[None, int]:
            check()
            return None, getsizeof(key)

        self._memo.one(exact_bytes(self._tools) or object(), checked)

    def _as_chunk_id(self, ids: bytes) -> list[int]:
        self._chunks.append(ids)
        return [-len(self._chunks)]
