"""DeepSeek V4's encoder, run on one exchange at a time. An exchange begins with an assistant."""

from sys import getsizeof
from typing import Any

from vllm.renderers.online_renderer import OnlineRenderer

from .....core.fast_paths import StepAside
from .....core.requests import Json
from ....upstream.calls.paused_call import PromptSpec
from ....upstream.conversations.conversation import Conversation
from ....upstream.encoders.deepseek import BOS, Encoding, Position, encoding_for
from ...memory.memo import Memo
from ...memory.plain_data import exact_bytes
from ...parsed import Parsed
from ...run import Run

_CLIENTS_ROLES = ("user", "developer", "tool")


class DeepSeekTemplate:
    def __init__(self, online: OnlineRenderer) -> None:
        self._encoding_for = encoding_for(online.renderer.tokenizer)

    def render(
        self, spec: PromptSpec, conversation: Conversation | None, parsed: Parsed, run: Run
    ) -> Json | None:
        if conversation is None:
            return None
        encoding: Encoding = self._encoding_for(conversation.turns, spec.chat_params)
        turns, roles = encoding.turns, [turn["role"] for turn in encoding.turns]
        if any(["task" in turn for turn in turns]):  # noqa: C419
            raise StepAside("request")
        # The first exchange takes in the first assistant too, so it never comes out empty.
        starts = [0, *[at for at, role in enumerate(roles) if role == "assistant"][1:]]
        last_client = -1
        if encoding.drops_thinking:
            last_client = max(
                [-1, *[at for at, role in enumerate(roles) if role in _CLIENTS_ROLES]]
            )
        # The encoder puts the tools into a new copy of a turn each time.
        identities = [
            exact_bytes(turn) or id(turn) if "tools" in turn else id(turn) for turn in turns
        ]
        keys, by_key = [], {}
        for start, end in zip(starts, [*starts[1:], len(turns)], strict=True):
            position = Position(start == 0, end == len(turns), last_client >= end)
            keys.append(key := (encoding.options, position, *identities[start:end]))
            by_key[key] = position, turns[start:end]

        def encode(key: Any) -> tuple[tuple[str, list[Json]], int]:
            position, own = by_key[key]
            text = encoding.encode(own, position)
            # The turns are kept, so that no other object gets their IDs.
            return (text, own), getsizeof(text) + sum(map(getsizeof, key))

        memo = Memo(parsed.cached, self)
        made = memo.each(keys, encode)
        memo.keep()
        run.report.caches.append(("template", *memo.hits_and_misses()))
        return conversation.as_prompt([BOS, *[text for text, _ in made]])
