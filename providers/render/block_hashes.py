"""The hash stage: the prefix-cache keys that a vLLM engine computes for a prompt."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from ...core.errors import RequestError
from ...core.requests import BlockHashing, RenderRequest
from ...core.results import Rendered
from ..loading.optional import if_possible, unavailable
from .parsed import Parsed

_ALGORITHMS = ("sha256", "sha256_cbor", "xxhash", "xxhash_cbor")
_FIELD = "options.block_hashes"


class BlockHasher:
    def __init__(self, adapters: Mapping[str, Any]) -> None:
        self._adapters = adapters
        self._hash_blocks = if_possible("block hashes", _import_hasher)

    def add_hashes(self, results: list[Rendered], request: RenderRequest, parsed: Parsed) -> None:
        if (how := request.block_hashing) is None:
            return
        if self._hash_blocks is None:
            raise unavailable("Block hashes")
        _check(how)
        body = parsed.body
        for result in results:
            try:
                result.block_hashes = self._hash_blocks(
                    result, how, self._adapters.get(body.model), body.cache_salt
                )
            except ImportError as error:
                message = f"The sidecar lacks a package: {error}"
                raise RequestError(message, f"{_FIELD}.algorithm") from None


def _import_hasher() -> Callable[..., list[bytes]]:
    from ..upstream.block_hasher import hash_blocks

    return hash_blocks


def _check(how: BlockHashing) -> None:
    if how.block_size < 1:
        raise RequestError("Set block_size to the engine's --block-size.", f"{_FIELD}.block_size")
    if how.algorithm not in _ALGORITHMS:
        raise RequestError(f"It must be one of {', '.join(_ALGORITHMS)}.", f"{_FIELD}.algorithm")
    if how.algorithm.startswith("xxhash") and "PYTHONHASHSEED" not in os.environ:
        raise RequestError(
            "With xxhash an engine seeds its hashes at random, unless PYTHONHASHSEED is set. "
            "Set it, to one value, for the engine and the sidecar.",
            f"{_FIELD}.algorithm",
        )
