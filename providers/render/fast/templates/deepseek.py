"""DeepSeek's encoders, run on only the exchanges that the conversation's last request lacked."""

import hashlib
from itertools import pairwise
from sys import getsizeof
from typing import Any

from vllm.renderers.online_renderer import OnlineRenderer

from .....core.fast_paths import StepAside
from .....core.packed_ids import PackedIds, pack
from .....core.requests import Json
from ....upstream.calls.paused_call import PromptSpec
from ....upstream.conversations.conversation import Conversation
from ....upstream.encoders.deepseek import CLIENTS_ROLES, DeepSeekEncoder, Position
from ...long_text import PromptEncoder, context_of
from ...memory.memo import Memo
from ...memory.plain_data import copied, exact_bytes
from ...parsed import Parsed
from ...run import Run
from ..tokens.native import NativeTokenizer

_Key = tuple[Any, ...]


class DeepSeekTemplate:
    def __init__(self, online: OnlineRenderer, native: NativeTokenizer | None) -> None:
        self._stock, self._native = online.renderer.tokenizer, native
        self._encoder = DeepSeekEncoder(self._stock)
        if self._encoder.gives_ids:
            self._closing_ids = _ids_that_end_a_part(self._stock)
            # For such a text vLLM builds a second tokenizer, in seconds. Workers share this one.
            marked = {"role": "user", "content": self._stock.eos_token}
            self._stock.apply_chat_template([marked], tokenize=True)

    def render(
        self, spec: PromptSpec, conversation: Conversation | None, parsed: Parsed, run: Run
    ) -> Json | None:
        if conversation is None or (params := spec.chat_params) is None:
            return None
        turns, given = conversation.turns, params.get_apply_chat_template_kwargs()
        options = self._encoder.options_for_all(
            given, turns, [one.value for one in parsed.messages]
        )
        tools, gives_ids = given.get("tools"), self._encoder.gives_ids
        if not ((options_key := exact_bytes(options)) and (tools_bytes := exact_bytes(tools))):
            raise StepAside("request")
        tools_key = hashlib.sha256(tools_bytes).digest()  # Any exchange's key may hold it.
        places: dict[_Key, tuple[Position, int, int]] = {}
        keys = []
        for position, start, end in self._exchanges([turn["role"] for turn in turns]):
            reads_tools = position.shows_tools or gives_ids  # V4.1 shows those that a search found.
            key = options_key, reads_tools and tools_key, position, *map(id, turns[start:end])
            keys.append(key)
            places[key] = position, start, end
        native = self._native if "tokenizer" in run.paths else None
        tokenize = native.encode if native else self._tokenize_slowly
        prompt_encoder = PromptEncoder(
            tokenize, context_of(spec.tokenize_params), run.media, run.count_limit
        )

        def encode(key: _Key) -> tuple[tuple[Any, list[Json]], int]:
            position, start, end = places[key]
            own, messages = turns[start:end], parsed.messages[start:end]
            sent = [copied(one.fresh()) for one in messages] if gives_ids else own
            made = self._encoder.encode(own, sent, position, options, tools, prompt_encoder)
            if gives_ids:
                made = made if type(made) is bytes else prompt_encoder.made_slowly(pack(made))
                if not position.is_last and made[-4:] not in self._closing_ids:
                    raise StepAside("request")
            # The turns are kept, so that no other object gets their IDs.
            return (made, own), getsizeof(made) + getsizeof(key) + len(options_key)

        with Memo(parsed.cached, self) as memo:
            pieces = [made for made, _ in memo.each(keys, encode)]
        run.report.caches.append(("template", *memo.hits_and_misses()))
        if not gives_ids:
            return conversation.as_prompt(pieces)
        prompt = conversation.as_prompt([])
        del prompt["prompt"]
        return prompt | {"prompt_token_ids": PackedIds(b"".join(pieces))}

    def _exchanges(self, roles: list[str]) -> list[tuple[Position, int, int]]:
        """The first exchange takes in the first assistant too, so it never comes out empty."""
        starts = [0, *[at for at, role in enumerate(roles) if role == "assistant"][1:]]
        last_of = dict(zip(roles, range(len(roles)), strict=True))
        lasts = [(role, last_of[role]) for role in CLIENTS_ROLES if role in last_of]
        tools_at = self._encoder.turn_with_tools(roles)
        may_drop = roles[-1] == "user" and "developer" in last_of
        return [
            (
                Position(
                    start == 0,
                    end == len(roles),
                    tuple([role for role, at in lasts if at >= end]),
                    start <= tools_at < end,
                    may_drop and "developer" in roles[start:end],
                ),
                start,
                end,
            )
            for start, end in pairwise([*starts, len(roles)])
        ]

    def _tokenize_slowly(self, text: str) -> bytes:
        return pack(self._stock.encode(text, add_special_tokens=False))


def _ids_that_end_a_part(tokenizer: Any) -> set[bytes]:
    """The added tokens after which the rest of a text can be tokenized on its own."""
    added = tokenizer.added_tokens_decoder
    contents = "\0".join(token.content for token in added.values())
    return {
        pack([number])
        for number, token in added.items()
        if not (token.rstrip or token.single_word) and contents.count(token.content) == 1
    }
