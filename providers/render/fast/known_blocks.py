"""The `block_hashes` fast path: the chain goes on from where the last request's tokens part."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ....core.requests import BlockHashing
from ....core.results import Digests, Rendered, in_prompt_order
from ..memory.compare import equal_items, equal_tokens
from ..memory.conversation_cache import CachedConversation

HashBlocks = Callable[[Digests | None], Digests]
"""Gives all of a prompt's digests, given the first ones."""


class _Hashed(NamedTuple):
    settings: tuple[Any, ...]
    token_ids: bytes
    media: list[tuple[int, int, str, str]]
    digests: Digests


class KnownBlocks:
    def hash(
        self,
        prompt: Rendered,
        how: BlockHashing,
        lineage: object,
        rest: HashBlocks,
        cached: CachedConversation,
    ) -> Digests:
        """`lineage` is all else that enters the hashes: the adapter and the salt."""
        hashes = prompt.features["mm_hashes"] if prompt.features else {}
        media = [
            (span["offset"], span["length"], modality, hashes[modality][index])
            for modality, index, span in in_prompt_order(prompt.features)
        ]
        last: _Hashed | None = cached.recall(self)
        first = None
        if last and last.settings == (how, lineage):
            count = equal_items(media, last.media)
            shared = min(
                equal_tokens(prompt.token_ids, last.token_ids),
                *[some[count][0] for some in (media, last.media) if count < len(some)],
                len(prompt.token_ids),
            )
            blocks = max(shared - how.lookahead_tokens, 0) // how.block_size
            first = last.digests.first(blocks) if blocks else None
        digests = rest(first)
        size = len(prompt.token_ids) + len(digests.data) + 400 * len(media)
        cached.keep(self, _Hashed((how, lineage), prompt.token_ids, media, digests), size)
        return digests
