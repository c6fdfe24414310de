"""gpt-oss's Harmony encoder, run on one message at a time."""

from typing import Any

import msgspec
from vllm.renderers.online_renderer import OnlineRenderer

from .....core.packed_ids import PackedIds
from .....core.requests import Json
from ....upstream.conversation import Conversation
from ....upstream.forms import Message
from ....upstream.harmony import HarmonyCalls
from ....upstream.paused_call import PromptSpec
from ...memory.memo import Memo
from ...parsed import Parsed

_PART_BYTES = 200


class _Encoded(msgspec.Struct):
    ids: bytes
    is_analysis: bool
    is_final_answer: bool


class HarmonyTemplate:
    def __init__(self, online: OnlineRenderer) -> None:
        self._calls = HarmonyCalls(online)
        self._next_turn = self._calls.next_turn()

    def render(self, spec: PromptSpec, _: Conversation | None, parsed: Parsed) -> Json:
        calls, memo = self._calls, Memo(parsed.trail, self)
        # These few messages hold the date and the tools, and how one is written depends on another.
        preamble, messages = calls.preamble(spec, parsed.messages)

        def encode_preamble(text: str) -> tuple[bytes, int]:
            ids = calls.encode(preamble)
            return ids, len(text) + len(ids)

        def encode(key: tuple[Message, Any]) -> tuple[list[_Encoded], int]:
            made = [
                _Encoded(calls.encode([one]), *calls.channel_of(one))
                for one in calls.convert(spec, *key)
            ]
            return made, sum(len(one.ids) + _PART_BYTES for one in made)

        opening = memo.one(calls.describe(preamble), encode_preamble)
        keys = list(zip(messages, calls.calls_answered(spec, messages), strict=True))
        parts = [part for made in memo.each(keys, encode) for part in made]
        memo.keep()
        # Reasoning is dropped once a final answer has followed it.
        final = max([-1, *[at for at, part in enumerate(parts) if part.is_final_answer]])
        kept = [part.ids for at, part in enumerate(parts) if at > final or not part.is_analysis]
        return {"prompt_token_ids": PackedIds(b"".join([opening, *kept, self._next_turn]))}
