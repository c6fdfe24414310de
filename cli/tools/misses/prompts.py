"""Prompts as a prefix cache tells them apart."""

import sys
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenside.v1.prompt_pb2 import RenderedPrompt

from ..saved import Saved
from ..target import Target

Lineage = tuple[str, str, str]
"""A model, an adapter and a cache salt."""
_USUAL_BLOCK_SIZE = 16
_NO_TOKEN_ID = 1 << 31


@dataclass(frozen=True, slots=True)
class Prompt:
    request: Saved
    rendered: RenderedPrompt
    model: str
    adapter: str

    def tokens(self, start: int = 0) -> "array[int]":
        """Its IDs from `start` on. A media span is filled with a number made from its hash."""
        tokens = array("I", self.rendered.token_ids[start:])
        for feature in self.rendered.features:
            first, end = max(feature.offset - start, 0), feature.offset + feature.length - start
            if first < end:
                mark = zlib.crc32(feature.hash.encode()) | _NO_TOKEN_ID
                tokens[first:end] = array("I", [mark]) * (end - first)
        return tokens

    @property
    def lineage(self) -> Lineage:
        """Prompts share nothing unless this is equal."""
        return self.model, self.adapter, self.rendered.cache_salt


class Prompts:
    """Renders requests with their block hashes."""

    def __init__(self, target: Target, block_size: int | None, is_own_sidecar: bool) -> None:
        """A sidecar of the command's own has had `block_size` among the engine's other flags."""
        self.target, self._block_size, self._is_own = target, block_size, is_own_sidecar
        models = target.info.models or [target.info]
        if not (block_size or all(model.block_hashes.block_size for model in models)):
            note = f"Blocks are taken to be {_USUAL_BLOCK_SIZE} tokens. Else give --block-size."
            print(note, file=sys.stderr)

    def block_size(self, request: Saved) -> int:
        by_flags = self.target.model_of(request.body.get("model")).block_hashes.block_size
        first, second = (
            (by_flags, self._block_size) if self._is_own else (self._block_size, by_flags)
        )
        return first or second or _USUAL_BLOCK_SIZE

    def of(self, request: Saved) -> list[Prompt] | str:
        """A text is the message of a refusal."""
        rendered = self.target.render_or_refusal(request, **self._options(request))
        return self._prompts(request, rendered)

    def of_all(self, requests: Sequence[Saved]) -> list[list[Prompt] | str]:
        results = self.target.render_all([(one, self._options(one)) for one in requests])
        return list(map(self._prompts, requests, results))

    def _options(self, request: Saved) -> dict[str, Any]:
        """Every algorithm finds the same blocks equal, and this one needs no seed."""
        return {"block_hashes": {"block_size": self.block_size(request), "algorithm": "sha256"}}

    def _prompts(
        self, request: Saved, rendered: Sequence[RenderedPrompt] | str
    ) -> list[Prompt] | str:
        if isinstance(rendered, str):
            return rendered
        requests = [request]
        if len(rendered) > 1 and len(listed := request.body.get("prompt") or ()) == len(rendered):
            requests = [request.with_fields(prompt=one) for one in listed]
        model = self.target.model_of(rendered[0].model).served_names[0]
        return [
            Prompt(requests[index % len(requests)], one, model, self.target.adapter_of(one))
            for index, one in enumerate(rendered)
        ]


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of their common prefix. Slices compare at C's speed."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
