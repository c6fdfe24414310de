"""A prefix cache that never evicts. It takes 8 bytes for each distinct block."""

from array import array
from collections.abc import Iterable

from .prompts import common_length

_BYTES_A_BLOCK = 8


class PrefixCache:
    """A tree of runs of blocks. Each prompt adds one run: its blocks that the cache lacked.

    Prompts are numbered in the order of their coming.
    """

    def __init__(self) -> None:
        self._runs: list[bytes] = []
        self._prompt_by_first_block: dict[str, dict[bytes, int]] = {}
        self._hits = array("q")
        self._parents = array("q")
        """For each prompt, the one whose run holds its last hit, or -1."""

    def add(self, model: str, hashes: Iterable[int]) -> int:
        """Gives the number of blocks that were there. A block's hash covers all before it."""
        blocks = array("Q", hashes).tobytes()
        prompts = self._prompt_by_first_block.setdefault(model, {})
        position, parent = 0, -1
        while (found := prompts.get(blocks[position : position + _BYTES_A_BLOCK])) is not None:
            parent, run = found, self._runs[found]
            is_whole = blocks.startswith(run, position)
            size = len(run) if is_whole else common_length(run, blocks[position:])
            position += size - size % _BYTES_A_BLOCK
        if run := blocks[position:]:
            prompts[run[:_BYTES_A_BLOCK]] = len(self._runs)
        self._runs.append(run)
        self._hits.append(position // _BYTES_A_BLOCK)
        self._parents.append(parent)
        return self._hits[-1]

    def last_goes_on_from_a_prompt(self) -> bool:
        """Whether the latest prompt found all the blocks of an earlier one."""
        if (parent := self._parents[-1]) < 0:
            return False
        return self._hits[-1] == self._hits[parent] + len(self._runs[parent]) // _BYTES_A_BLOCK

    def has_the_last_hit(self, prompt: int) -> bool:
        """Whether that earlier prompt has all the blocks that the latest one found."""
        while prompt > self._parents[-1]:
            if self._hits[prompt] < self._hits[-1]:
                return False
            prompt = self._parents[prompt]
        return prompt == self._parents[-1]
