"""Names what kind of change broke a prefix."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from ....core.requests import Json
from .changes import CONVERSATION_KEYS, Change, differs_only_in_key_order, is_same

Kind = Literal[
    "model",
    "adapter",
    "salt",
    "timestamp",
    "random_id",
    "tool_order",
    "tool",
    "key_order",
    "image",
    "video",
    "audio",
    "reasoning",
    "dropped_turns",
    "message",
    "setting",
    "template_drops_reasoning",
    "template",
    "api",
]
EXPLANATIONS: dict[Kind, str] = {
    "model": "the model differs",
    "adapter": "the adapter differs",
    "salt": "the cache salt differs",
    "timestamp": "a timestamp changes",
    "random_id": "a random ID changes",
    "tool_order": "the tools are in another order",
    "tool": "a tool is added, removed or changed",
    "key_order": "JSON keys are in another order",
    "image": "an image differs",
    "video": "a clip differs",
    "audio": "a sound differs",
    "reasoning": "the client dropped or changed earlier reasoning",
    "dropped_turns": "earlier messages were dropped",
    "message": "a message differs",
    "setting": "a setting that enters the prompt differs",
    "template_drops_reasoning": "the template rewrote an earlier turn: it dropped the reasoning",
    "template": "the template rewrote an earlier turn",
    "api": "the requests are of different APIs, and part here",
}

_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning")
_THOUGHT = re.compile(r"^(.*?)</think>", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Cause:
    kind: Kind
    path: str
    role: str = ""
    """That of the message at `path`."""

    @property
    def explanation(self) -> str:
        is_system = self.role in ("system", "developer") or self.key in ("system", "instructions")
        if not is_system or self.kind not in ("timestamp", "random_id", "message"):
            return EXPLANATIONS[self.kind]
        if self.kind == "message":
            return "the system prompt differs"
        return f"{EXPLANATIONS[self.kind]} in the system prompt"

    @property
    def key(self) -> str:
        return self.path.partition("[")[0]


def cause_of(change: Change, old_body: Json, new_body: Json) -> Cause:
    """As far as the bodies tell it. Only the prompts show a timestamp or an image."""
    role = role_of(change.new) or role_of(change.old)
    return Cause(
        _kind(change, old_body.get(change.key), new_body.get(change.key)), change.path, role
    )


def role_of(item: Any) -> str:
    return str(item.get("role", "")) if isinstance(item, dict) else ""


def reasoning_in(item: Any) -> list[Any]:
    """Under any of its names, in any API."""
    if not isinstance(item, dict):
        return []
    if _is_reasoning(item):
        return [item]
    found = [item[key] for key in ("reasoning", "reasoning_content") if item.get(key)]
    if isinstance(content := item.get("content"), list):
        return found + [one for part in content for one in reasoning_in(part)]
    return found + (_THOUGHT.findall(content) if isinstance(content, str) else [])


def _kind(change: Change, old_list: Any, new_list: Any) -> Kind:
    old, new = change.old, change.new
    if change.key == "tools" and change.index is not None:
        old_names, new_names = _names(old_list), _names(new_list)
        if old_names != new_names:
            return "tool_order" if sorted(old_names) == sorted(new_names) else "tool"
    if differs_only_in_key_order(*change.values):
        return "key_order"
    if change.key in CONVERSATION_KEYS and change.index is not None:
        later = (at for at in range(change.index + 1, len(old_list)) if is_same(old_list[at], new))
        if (found := next(later, None)) is not None:
            dropped = old_list[change.index : found]
            return "reasoning" if all(map(_is_reasoning, dropped)) else "dropped_turns"
        if change.field is not None:
            old, new = ({change.field: value} for value in change.values)
        is_one_turn = role_of(old) == role_of(new) or _is_reasoning(old) or _is_reasoning(new)
        if is_one_turn and reasoning_in(old) != reasoning_in(new):
            return "reasoning"
    if change.key == "tools":
        return "tool"
    is_text = change.key in ("system", "instructions", "prompt", *CONVERSATION_KEYS)
    return "message" if is_text else "setting"


def _is_reasoning(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in _REASONING_PARTS


def _names(tools: list[Any]) -> list[str]:
    named = [tool.get("function") or tool if isinstance(tool, dict) else tool for tool in tools]
    return [json.dumps(one.get("name") if isinstance(one, dict) else one) for one in named]
