"""Caches of many sizes at once, each of which evicts its least recently used blocks.

A block is in such a cache if fewer blocks than the cache holds have been used since it was. So one
list of all blocks, in the order of their last use, answers for every size. As in vLLM, a prompt's
later blocks count as older than its earlier ones.
"""

from array import array
from collections.abc import Iterator, Sequence

from .prompts import common_length

_BYTES_A_BLOCK = 8
_PROMPTS_A_GROUP = 512
_BLOCKS_NOT_FOR_CACHING = 2
"""vLLM keeps one block empty, and another takes the tokens past each prompt's last whole block."""


class RecentBlocks:
    """For each prompt, the run of its blocks that no later prompt has used."""

    def __init__(self) -> None:
        self._run_by_first_block: dict[bytes, tuple[int, bytes]] = {}
        self._counts, self._group_counts = array("q"), array("q")
        """Of the blocks in each prompt's run, and their sums, which make `_used_after` quick."""

    def add(self, hashes: Sequence[int]) -> list[range]:
        """Gives the ranks of the blocks that earlier prompts had. The newest block's rank is 0."""
        blocks = array("Q", hashes).tobytes()
        taken = list(self._take(blocks))
        ranks = [range(start := self._used_after(one), start + count) for one, count in taken]
        for prompt, count in taken:
            self._change_count(prompt, -count)
        prompt = len(self._counts)
        self._counts.append(0)
        if prompt % _PROMPTS_A_GROUP == 0:
            self._group_counts.append(0)
        self._change_count(prompt, len(hashes))
        self._keep(prompt, blocks)
        return ranks

    def _take(self, blocks: bytes) -> Iterator[tuple[int, int]]:
        """Cuts these blocks off the runs that have them. Gives each run's prompt, and a count."""
        at = 0
        while found := self._run_by_first_block.pop(blocks[at : at + _BYTES_A_BLOCK], None):
            prompt, run = found
            size = len(run) if blocks.startswith(run, at) else common_length(run, blocks[at:])
            size -= size % _BYTES_A_BLOCK
            self._keep(prompt, run[size:])
            at += size
            yield prompt, size // _BYTES_A_BLOCK

    def _keep(self, prompt: int, run: bytes) -> None:
        if run:
            self._run_by_first_block[run[:_BYTES_A_BLOCK]] = prompt, run

    def _change_count(self, prompt: int, change: int) -> None:
        self._counts[prompt] += change
        self._group_counts[prompt // _PROMPTS_A_GROUP] += change

    def _used_after(self, prompt: int) -> int:
        next_group = prompt // _PROMPTS_A_GROUP + 1
        in_its_group = self._counts[prompt + 1 : next_group * _PROMPTS_A_GROUP]
        return sum(in_its_group) + sum(self._group_counts[next_group:])


class CacheSizes:
    """Each model has a cache of its own, as each engine has."""

    def __init__(self, asked_for: int | None) -> None:
        self.asked_for = asked_for
        sizes = {1 << power for power in range(8, 37)} | ({asked_for} if asked_for else set())
        self.reused_tokens = dict.fromkeys(sorted(sizes), 0)
        """By a cache's size in tokens."""
        self._by_model: dict[str, RecentBlocks] = {}

    def add(self, model: str, hashes: Sequence[int], block_size: int, most_hits: int) -> None:
        ranks = self._by_model.setdefault(model, RecentBlocks()).add(hashes)
        all_hits = sum(map(len, ranks))
        for size in self.reused_tokens if ranks else ():
            held = size // block_size - _BLOCKS_NOT_FOR_CACHING
            hits = all_hits
            if ranks[-1].stop > held:
                hits = sum(len(range(some.start, min(some.stop, held))) for some in ranks)
            self.reused_tokens[size] += min(hits, most_hits) * block_size

    def curve(self) -> dict[int, int]:
        """From the last size that gives nothing to the first that gives all, and the user's."""
        sizes, reused = list(self.reused_tokens), list(self.reused_tokens.values())
        last = reused.index(reused[-1])
        shown = sizes[min(max(reused.count(0) - 1, 0), last) : last + 1]
        return {
            size: one
            for size, one in self.reused_tokens.items()
            if size in (*shown, self.asked_for)
        }
