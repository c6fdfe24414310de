"""DeepSeek V4's `encode_messages`, for a part of a conversation."""

from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.renderers import ChatParams
from vllm.tokenizers import deepseek_v4
from vllm.tokenizers import deepseek_v4_encoding as encoder

from ....core.fast_paths import StepAside
from ....core.requests import Json
from ..copies import rebound

FOLLOWS = {
    "template/deepseek_v4": [
        "vllm.renderers.deepseek_v4:DeepseekV4Renderer",
        "vllm.tokenizers.deepseek_v4:get_deepseek_v4_tokenizer",
        "vllm.tokenizers.deepseek_v4_encoding",
    ],
}

BOS: str = encoder.bos_token
_without_old_thinking = encoder._drop_thinking_messages


class Position(NamedTuple):
    """All that the rest of a conversation means to a part that ends before an assistant's turn."""

    is_first: bool
    is_last: bool
    client_speaks_later: bool


class Encoding:
    """Takes the arguments of `encode_messages`."""

    def __init__(
        self, turns: list[Json], thinking_mode: str, drop_thinking: bool, reasoning_effort: Any
    ) -> None:
        self.turns = turns
        self.drops_thinking = bool(drop_thinking) and not any([t.get("tools") for t in turns])  # noqa: C419
        self.options = thinking_mode, self.drops_thinking, reasoning_effort

    def encode(self, turns: list[Json], position: Position) -> str:
        roles = [turn["role"] for turn in turns]
        if not (position.is_first or turns[0].get("tool_calls")) and roles.count("tool") > 1:
            raise StepAside("request")  # These results are sorted by an earlier turn's calls.
        before = [] if position.is_first else [{"role": "system"}]
        after = [] if position.is_last else [{"role": "assistant"}]
        after += [{"role": "user"}] if position.client_speaks_later else []
        merged = encoder.sort_tool_results_by_call_order(encoder.merge_tool_messages(turns))
        window = before + merged + after
        if self.options[0] == "thinking" and self.drops_thinking:
            window = _without_old_thinking(window)
        own = range(len(before), len(window) - len(after))
        return "".join([encoder.render_message(index, window, *self.options) for index in own])


def encoding_for(tokenizer: Any) -> Callable[[list[Json], ChatParams], Encoding]:
    """Follows the tokenizer's `apply_chat_template` as far as its call of the encoder."""
    (owner,) = [kind for kind in type(tokenizer).__mro__ if kind.__module__ == deepseek_v4.__name__]
    apply = rebound(vars(owner)["apply_chat_template"], encode_messages=Encoding)

    def prepare(turns: list[Json], params: ChatParams) -> Encoding:
        options = params.get_apply_chat_template_kwargs()
        if options.get("tokenize", True):
            raise StepAside("request")
        return apply(tokenizer, conversation=turns, messages=turns, **options)

    return prepare
