"""The hash stage: the prefix-cache keys that a vLLM engine computes for a prompt."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ...core.errors import RequestError
from ...core.limits import check_reply_size, most_tokens_of_a_count
from ...core.requests import HASH_ALGORITHMS, BlockHashing, RenderRequest
from ...core.results import Digests, ModelInfo, Rendered
from ...core.settings import Limits
from ...core.supervision import HEAVY
from ..loading.adapters import adapter_for, as_request
from ..loading.optional import if_possible, unavailable
from ..upstream.followed.known_code import require_known
from .fast.known_blocks import KnownBlocks
from .long_text import too_long_to_hash
from .parsed import Parsed
from .run import Run

_REPLY_BYTES_A_BLOCK = 42
_MOST_LIGHT_BLOCKS = 50_000
_FIELD = "options.block_hashes"


class BlockHasher:
    def __init__(
        self, info: ModelInfo, adapters: Mapping[str, Any], limits: Limits, fast: KnownBlocks | None
    ) -> None:
        self._by_flags, self._most_tokens = info.hashing, most_tokens_of_a_count(info.max_model_len)
        self._adapters, self._limits, self._fast = adapters, limits, fast
        self._hash_blocks = if_possible("block hashes", _import_hasher)

    def add_hashes(
        self, results: list[Rendered], request: RenderRequest, parsed: Parsed, run: Run
    ) -> None:
        if request.block_hashing is None:
            return
        how = request.block_hashing.over(self._by_flags)
        if self._hash_blocks is None:
            raise unavailable("Block hashes")
        _check(how)
        if any(result.token_count > self._most_tokens for result in results):
            raise too_long_to_hash(self._most_tokens)
        blocks = sum(result.token_count for result in results) // how.block_size
        check_reply_size(blocks * _REPLY_BYTES_A_BLOCK, self._limits)
        if blocks > _MOST_LIGHT_BLOCKS:
            run.media.supervisor.expect(HEAVY)
        modalities = results[0].features["mm_hashes"] if results[0].features else {}
        if request.api == "responses":  # vLLM looks for no default adapter there.
            modalities = {}
        adapter = adapter_for(self._adapters, parsed.request_model.model, modalities)
        adapter = as_request(request.adapter) if request.adapter else adapter
        salt = parsed.request_model.cache_salt
        lineage = adapter and (adapter.lora_name, adapter.lora_path), salt
        for result in results:
            hash_rest = partial(self._hash_blocks, result, how, adapter, salt)
            if self._fast:
                arguments = result, how, lineage, hash_rest, parsed.cached
                result.block_hashes = run.attempt("block_hashes", self._fast.hash, *arguments)
            try:
                if result.block_hashes is None:
                    result.block_hashes = hash_rest()
            except ImportError as error:
                message = f"The sidecar lacks a package: {error}"
                raise RequestError(message, f"{_FIELD}.algorithm") from None


def _import_hasher() -> Callable[..., Digests]:
    require_known("block_hashes")
    from ..upstream.blocks.block_hasher import hash_blocks

    return hash_blocks


def _check(how: BlockHashing) -> None:
    if how.block_size < 1:
        raise RequestError(
            "The flags do not tell the size at which the engine hashes blocks. Set block_size, or "
            "give the sidecar --block-size. If the model may have several kinds of cache, as with "
            "a sliding window, give it --prefix-match-unit instead: the greatest common divisor "
            "of the 'kv cache group sizes' in the engine's log. `tokenside verify --kv-events` "
            "finds that size too.",
            f"{_FIELD}.block_size",
        )
    if how.lookahead_is_unknown:
        raise RequestError(
            "The sidecar cannot read the draft model of --speculative-config, which decides this. "
            "Set it, or set ignore_flags if it is 0. `tokenside verify --kv-events` finds it.",
            f"{_FIELD}.lookahead_tokens",
        )
    if how.algorithm not in HASH_ALGORITHMS:
        raise RequestError(
            f"It must be one of {', '.join(HASH_ALGORITHMS)}.", f"{_FIELD}.algorithm"
        )
    if how.algorithm.startswith("xxhash") and "PYTHONHASHSEED" not in os.environ:
        raise RequestError(
            "With xxhash an engine seeds its hashes at random, unless PYTHONHASHSEED is set. "
            "Set it, to one value, for the engine and the sidecar.",
            f"{_FIELD}.algorithm",
        )
