"""The settings by which an engine hashes blocks, as far as they can be told outside its core."""

import copy
from argparse import Namespace
from math import gcd

from vllm.config import ParallelConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs

from ...core.requests import BlockHashing
from .version import at_least


def hashing_by_flags(flags: Namespace, config: VllmConfig, lookahead_tokens: int) -> BlockHashing:
    """With no block size, if that is left to the engine's device or to a hybrid model's layers."""
    size = 0 if config.model_config.is_hybrid else flags.block_size or 0
    return BlockHashing(
        flags.prefix_match_unit or size * flags.decode_context_parallel_size,
        flags.prefix_caching_hash_algo,
        lookahead_tokens,
        flags.enable_tower_connector_lora,
    )


def lookahead_by_flags(flags: Namespace, config: VllmConfig) -> int:
    """Reads a draft model's configuration, if there is one."""
    engine_args = AsyncEngineArgs.from_cli_args(copy.deepcopy(flags))
    speculative = engine_args.create_speculative_config(config.model_config, ParallelConfig())
    if speculative is None:
        return 0
    config = copy.copy(config)
    config.speculative_config = speculative
    if at_least(0, 34):
        return config._resolve_num_hash_lookahead_tokens()
    return config.num_hash_lookahead_tokens


def hashing_of_engine(flags: Namespace, config: VllmConfig) -> BlockHashing:
    """`config` is that of an engine that has started, and written its block sizes into it."""
    cache = config.cache_config
    size = cache.block_size * flags.decode_context_parallel_size
    if config.model_config.is_hybrid:
        size = gcd(size, cache.mamba_block_size or size)
    return BlockHashing(
        cache.prefix_match_unit or size,
        cache.prefix_caching_hash_algo,
        config.num_hash_lookahead_tokens,
        flags.enable_tower_connector_lora,
    )
