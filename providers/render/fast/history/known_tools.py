"""A chat's tools are validated and dumped once, even if its other settings change."""

from typing import Any, NamedTuple

from cachetools import LRUCache
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam

from .....core.requests import Json

STAND_IN_TOOLS = [{"type": "function", "function": {"name": "a"}}]


class _KnownTool(ChatCompletionToolsParam):
    __slots__ = ("dump",)

    def model_dump(self, **options: Any) -> Any:
        return super().model_dump(**options) if options else self.dump


class _ToolList(NamedTuple):
    tools: list[_KnownTool]
    weight: int


class KnownTools:
    def __init__(self, cache_bytes: int) -> None:
        self._lists = LRUCache[tuple[bytes, bytes], _ToolList](cache_bytes, lambda one: one.weight)

    def find(self, salt: bytes, text: bytes) -> _ToolList | None:
        return self._lists.get((salt, text))

    def remember(
        self, salt: bytes, text: bytes, tools: list[ChatCompletionToolsParam], weight: int
    ) -> None:
        if weight <= self._lists.maxsize:
            self._lists[salt, text] = _ToolList(list(map(_known, tools)), weight)


def may_be_shared(tools: bytes, body: Json) -> bool:
    """Not if vLLM may search or change this request's tools."""
    return body.get("tool_choice", "auto") == "auto" and b"$defs" not in tools


def _known(tool: ChatCompletionToolsParam) -> _KnownTool:
    known = object.__new__(_KnownTool)
    known.__setstate__(tool.model_copy(deep=True).__getstate__())
    object.__setattr__(known, "dump", tool.model_dump())
    return known
