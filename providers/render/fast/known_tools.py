"""Part of the `history` fast path: a list of tools is validated and dumped once."""

from typing import Any

import msgspec
from cachetools import LRUCache
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam


class _KnownTool(ChatCompletionToolsParam):
    __slots__ = ("dump",)

    def model_dump(self, **options: Any) -> Any:
        return super().model_dump(**options) if options else self.dump


class KnownTools:
    def __init__(self, cache_bytes: int) -> None:
        # The bytes, vLLM's objects and their dumps.
        self._lists = LRUCache[bytes, tuple[int, list[Any]]](cache_bytes, lambda kept: kept[0])

    def find(self, text: bytes) -> list[Any] | None:
        kept = self._lists.get(text)
        return list(kept[1]) if kept else None

    def remember(self, text: bytes, tools: list[ChatCompletionToolsParam]) -> None:
        if (size := 20 * len(text)) <= self._lists.maxsize:
            self._lists[text] = size, list(map(_known, tools))


def shareable(tools: msgspec.Raw, tool_choice: msgspec.Raw) -> bytes:
    """The list's JSON, or nothing if vLLM may search or change this request's tools."""
    text = bytes(tools) if bytes(tool_choice) in (b"", b'"auto"') else b""
    return b"" if b"$defs" in text else text


def _known(tool: ChatCompletionToolsParam) -> _KnownTool:
    known = object.__new__(_KnownTool)
    known.__setstate__(tool.model_copy(deep=True).__getstate__())
    object.__setattr__(known, "dump", tool.model_dump())
    return known
