"""gpt-oss's Harmony encoder, run on one message at a time."""

from datetime import date
from math import inf
from typing import Any

import msgspec
from vllm.renderers.online_renderer import OnlineRenderer

from .....core.packed_ids import PackedIds
from .....core.requests import Json
from ....upstream.calls.paused_call import PromptSpec
from ....upstream.conversations.conversation import Conversation
from ....upstream.conversations.messages import Message
from ....upstream.encoders.harmony import HarmonyCalls
from ...long_text import PromptEncoder
from ...memory.memo import Memo
from ...parsed import Parsed
from ...run import Run

_PART_BYTES = 200


class _Encoded(msgspec.Struct):
    ids: bytes
    is_analysis: bool
    is_final_answer: bool


class HarmonyTemplate:
    def __init__(self, online: OnlineRenderer) -> None:
        self._calls = HarmonyCalls(online)
        self._next_turn = self._calls.next_turn()

    def render(self, spec: PromptSpec, _: Conversation | None, parsed: Parsed, run: Run) -> Json:
        calls, memo = self._calls, Memo(parsed.cached, self)
        request = spec.inputs[0]
        texts = PromptEncoder(calls.encode_text, calls.context(spec), run.media, run.count_limit)
        first, rest = calls.opening(spec, parsed.messages)

        def build_preamble(_: object) -> tuple[tuple[str, list[Any], Any], int]:
            made = calls.preamble(spec, first)
            text = calls.describe(made)
            # Holding the request keeps Python from giving its `id`, a part of the key, to another.
            return (text, made, request), 5 * len(text)

        def encode_preamble(_: str) -> tuple[bytes, int]:
            for instructions in calls.instructions_in(preamble):
                texts.check(instructions)
            ids = calls.encode(preamble)
            return ids, len(ids)

        def encode_one(message: Any) -> _Encoded:
            is_analysis, is_final_answer = calls.channel_of(message)
            # Reasoning may yet be dropped, so it does not count towards the context.
            own = (
                PromptEncoder(calls.encode_text, inf, run.media, run.count_limit)
                if is_analysis
                else texts
            )
            ids = calls.encode_one(message, parsed.cache_salt, own.encode)
            return _Encoded(ids, is_analysis, is_final_answer)

        def encode(key: tuple[Message, Any]) -> tuple[list[_Encoded], int]:
            made = list(map(encode_one, calls.convert(spec, *key)))
            return made, sum(len(one.ids) + _PART_BYTES for one in made)

        with memo:
            # The preamble holds the date and the tools. Other settings may give the same one.
            text, preamble, _request = memo.one((id(request), date.today(), *first), build_preamble)
            opening = memo.one(text, encode_preamble)
            keys = list(zip(rest, calls.calls_answered(spec, rest), strict=True))
            parts = [part for made in memo.each(keys, encode) for part in made]
        run.report.caches.append(("template", *memo.hits_and_misses()))
        # Reasoning is dropped once a final answer has followed it.
        final = max([-1, *[at for at, part in enumerate(parts) if part.is_final_answer]])
        kept = [part.ids for at, part in enumerate(parts) if at > final or not part.is_analysis]
        return {"prompt_token_ids": PackedIds(b"".join([opening, *kept, self._next_turn]))}
