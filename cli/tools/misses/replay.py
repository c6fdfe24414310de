"""Replays a log against a prefix cache."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

from xxhash import xxh3_64_intdigest

from ..problems import Problems
from ..saved import Saved, SavedFile, Unreadable
from .cache_sizes import CacheSizes
from .losses import Losses
from .prefix_cache import PrefixCache
from .prompts import Prompt, Prompts
from .seen_text import Known, SeenText
from .spool import Spool

_BATCH_REQUESTS = 32
_BATCH_CHARACTERS = 1 << 20
_BATCHES_AHEAD = 2
_LEAST_LOSS = 32
"""Fewer tokens than this recur by chance, as a template's own words do."""
_BY_CHANCE = ("message", "image", "video", "audio", "api")
_OTHER_COUNT = (
    "counted as {} tokens, where the log says {}. The engine may have another model or other "
    "flags, or the gateway may have changed the request or left a field out of the log"
)


class Replay:
    def __init__(
        self, prompts: Prompts, scratch: IO[bytes], problems: Problems, cache_tokens: int | None
    ) -> None:
        self.requests = self.skipped = self.tokens = self.reused_tokens = 0
        """The reused tokens are those of a cache that never evicts."""
        self.left_out = self.other_counts = 0
        self.sizes, self._problems = CacheSizes(cache_tokens), problems
        self.block_sizes: set[int] = set()
        self.losses = Losses(prompts)
        self._prompts = prompts
        self._cache, self._seen, self._spool = PrefixCache(), SeenText(), Spool(scratch)

    def run(self, log: SavedFile) -> Iterator[None]:
        """Yields after each batch. The sidecar renders the next ones meanwhile."""
        waiting = deque[tuple[list[Saved], Future[list[list[Prompt] | str]]]]()
        with ThreadPoolExecutor(_BATCHES_AHEAD) as pool:
            for batch in self._batches(log):
                waiting.append((batch, pool.submit(self._prompts.of_all, batch)))
                if len(waiting) > _BATCHES_AHEAD:
                    self._take(*waiting.popleft())
                    yield
            while waiting:
                self._take(*waiting.popleft())

    def _batches(self, log: SavedFile) -> Iterator[list[Saved]]:
        batch: list[Saved] = []
        size = 0
        for request in log:
            if isinstance(request, Unreadable):
                self._skip(request, request.problem)
                continue
            if request.left_out:
                self.left_out += 1
                self._problems.add(request.place, f"left out, since {request.left_out}")
                continue
            batch.append(request)
            size += request.characters
            if len(batch) == _BATCH_REQUESTS or size >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _take(self, batch: list[Saved], results: Future[list[list[Prompt] | str]]) -> None:
        for request, prompts in zip(batch, results.result(), strict=True):
            if isinstance(prompts, str):
                self._skip(request, prompts)
                continue
            self.requests += 1
            before = self.tokens
            for prompt in prompts:
                self._add(prompt)
            if request.logged_tokens not in (0, tokens := self.tokens - before):
                self.other_counts += 1
                self._problems.add(
                    request.place, _OTHER_COUNT.format(tokens, request.logged_tokens)
                )

    def _add(self, prompt: Prompt) -> None:
        size, length = self._prompts.block_size(prompt.request), len(prompt.rendered.token_ids)
        hashes = prompt.rendered.block_hashes.low_bits[:]
        hits = self._cache.add(prompt.model, hashes)
        self.block_sizes.add(size)
        self.tokens += length
        # An engine computes at least the last token, and so the block that it is in.
        most_hits = (length - 1) // size
        self.reused_tokens += min(hits, most_hits) * size
        self.sizes.add(prompt.model, hashes, size, most_hits)

        scopes = _number(prompt.lineage, hashes[hits - 1 : hits]), _number(prompt.model)
        missed, shares_the_prefix = prompt.tokens(hits * size), self._cache.has_the_last_hit
        near, far = self._seen.add(len(self._spool), missed, scopes, shares_the_prefix)
        self._spool.add(prompt.request, prompt.lineage)
        least = max(size, _LEAST_LOSS)
        if near and near.tokens >= least:
            self.losses.add(*self._spool[near.prompt], prompt, near.tokens)
        if far and self._is_own_history(far, near, least):
            self.losses.add(*self._spool[far.prompt], prompt, far.tokens, unless=_BY_CHANCE)

    def _is_own_history(self, far: Known, near: Known | None, least: int) -> bool:
        """A conversation hits past its own last turn's prefix if another has cached the new one.

        Its miss then starts with its history. Other text from behind another prefix is chance.
        """
        starts_the_miss = far.start <= 2 * least + (near.tokens if near else 0)
        if self._cache.last_goes_on_from_a_prompt():  # That is as a rule its own last turn.
            least *= 8
        return starts_the_miss and far.tokens >= least

    def _skip(self, request: Saved | Unreadable, problem: str) -> None:
        self.skipped += 1
        self._problems.add(request.place, problem)


def _number(*values: object) -> int:
    return xxh3_64_intdigest(ascii(values).encode())
