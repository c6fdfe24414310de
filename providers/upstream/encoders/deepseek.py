"""The encoders of DeepSeek V3.2, V4 and V4.1, run on one exchange of a conversation.

An exchange begins with an assistant's turn. Its text depends on the other turns only through the
roles that speak later, and through the tools. So vLLM's own encoder gets the exchange between a few
placeholder turns that tell it those, and only the text of the exchange's own turns is kept.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from ....core.fast_paths import StepAside
from ....core.requests import Json
from ..copies import rebound

FOLLOWS = {
    "template/deepseek": [
        "vllm.renderers.deepseek_v32:DeepseekV32Renderer",
        "vllm.renderers.deepseek_v4",
        "vllm.tokenizers.deepseek_v32",
        "vllm.tokenizers.deepseek_v32_encoding",
        "vllm.tokenizers.deepseek_v4",
        "vllm.tokenizers.deepseek_v4_encoding",
        "vllm.tokenizers.deepseek_v41",
        "vllm.tokenizers.deepseek_v41_encoding",
    ],
}

CLIENTS_ROLES = ("developer", "system", "tool", "user")
_KEYS_THAT_SPAN_EXCHANGES = frozenset({"tools", "task", "content_blocks"})
_PLACEHOLDER = "tokenside_placeholder"
"""Its value is `...`, which no client can send."""


class Position(NamedTuple):
    """All that the rest of a conversation means to an exchange."""

    is_first: bool
    is_last: bool
    later_roles: tuple[str, ...]
    """In the order of `CLIENTS_ROLES`."""
    shows_tools: bool
    may_drop_a_turn: bool
    """Whether it has a developer's turn, in a conversation that ends with a user's.

    With thinking on, V3.2 then drops that turn and fails, and so must the exchange.
    """


class DeepSeekEncoder:
    _check_text: Callable[[str], None]

    def __init__(self, tokenizer: Any) -> None:
        (owner,) = [one for one in type(tokenizer).__mro__ if ".deepseek_v" in one.__module__]
        apply = vars(owner)["apply_chat_template"]
        whole = apply.__globals__["encode_messages"]
        self._render_message = whole.__globals__["render_message"]
        self._encode_messages = rebound(whole, render_message=self._render_if_own)
        self._apply = rebound(apply, encode_messages=self._encode_exchange)
        self._is_first, self._has_begun, self._has_ended = True, True, False
        self.gives_ids = owner.__module__.endswith("v41")
        """V4.1 tokenizes inside its encoder, so that special tokens in a message stay text."""
        self._tools_have_a_turn = owner.__module__.endswith("v32")

    def turn_with_tools(self, roles: list[str]) -> int:
        """The index of the turn in which, or before which, the request's tools are shown."""
        return roles.index("system") if "system" in roles and not self._tools_have_a_turn else 0

    def options_for_all(self, given: Json, turns: list[Json], messages: list[Json]) -> Json:
        """`given` is for `apply_chat_template`. Raises `StepAside` for what spans exchanges."""
        if given.get("tokenize", True) or given.keys() & {"truncation", "max_length"}:
            raise StepAside("request")
        if turns[0]["role"] == "tool" or any(["task" in turn for turn in turns]):  # noqa: C419
            raise StepAside("request")
        for message in messages if self.gives_ids else ():  # V4.1 reads keys that turns lack.
            keys = message.keys() & _KEYS_THAT_SPAN_EXCHANGES
            if keys and (keys, message["role"]) != ({"tools"}, "developer"):
                raise StepAside("request")
        options = {key: value for key, value in given.items() if key != "tools"}
        if given.get("tools") or any([turn.get("tools") for turn in turns]):  # noqa: C419
            options["drop_thinking"] = False
        return options | {"tokenize": self.gives_ids}

    def encode(
        self,
        turns: list[Json],
        messages: list[Json],
        position: Position,
        options: Json,
        tools: list[Json] | None,
        prompt_encoder: Any,
    ) -> Any:
        """The exchange's text, or else its IDs. `messages` are what the turns were parsed from.

        The IDs are packed ones of the `PromptEncoder`'s, or a list that vLLM has made itself.
        """
        results = sum(turn["role"] == "tool" for turn in turns)
        if results > 1 and not (position.is_first or turns[0].get("tool_calls")):
            raise StepAside("request")  # These results are sorted by an earlier turn's calls.
        parts = [
            part["type"] for one in turns if type(one["content"]) is list for part in one["content"]
        ]
        needs_tools = position.shows_tools or "tool_reference" in parts
        if needs_tools and position.is_first and not position.shows_tools:
            raise StepAside("request")
        before, after = _placeholders(position)
        options = options | {"tools": tools if needs_tools else None}
        if not position.is_last:
            options |= {"add_generation_prompt": True, "continue_final_message": False}
        images: list[int] = []
        if self.gives_ids:
            options["image_order"] = images
        self._is_first = self._has_begun = position.is_first
        self._has_ended, self._check_text = False, prompt_encoder.check
        made = self._apply(
            SimpleNamespace(encode=lambda text, **_: prompt_encoder.encode(text)),
            conversation=before + turns + after,
            messages=before + messages + after,
            **options,
        )
        if self.gives_ids and images != list(range(parts.count("image"))):
            raise StepAside("request")  # The renderer must reorder or drop the images.
        return made

    def _encode_exchange(self, messages: list[Json], **options: Any) -> str:
        text = self._encode_messages(messages, add_default_bos_token=self._is_first, **options)
        if self.gives_ids:
            self._check_text(text)
        return text

    def _render_if_own(self, index: int, messages: list[Json], *more: Any, **options: Any) -> str:
        turn = messages[index]
        if turn["role"] == "assistant":
            self._has_begun = True
            self._has_ended |= turn.get(_PLACEHOLDER) is ...
        is_own = self._has_begun and not self._has_ended
        return self._render_message(index, messages, *more, **options) if is_own else ""


def _placeholders(position: Position) -> tuple[list[Json], list[Json]]:
    """The turns to put before an exchange, and those to put after it."""
    before = [] if position.is_first else ["system"] * (not position.shows_tools) + ["user"]
    after = [] if position.is_last else ["assistant", *position.later_roles]
    if after and not position.may_drop_a_turn:
        after.append("assistant")
    turns = [{"role": role, "content": "a", _PLACEHOLDER: ...} for role in before + after]
    return turns[: len(before)], turns[len(before) :]
