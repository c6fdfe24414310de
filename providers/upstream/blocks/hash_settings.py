"""The settings by which an engine hashes blocks: told from its flags, or asked of its core."""

import copy
import re
from argparse import Namespace
from typing import Any

from vllm.config import ModelConfig, ParallelConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs

from ....core.requests import BlockHashing
from ..followed.known_code import require_known
from ..version import at_least

FOLLOWS = {
    "block_size": [
        "vllm.v1.core.kv_cache_utils:resolve_kv_cache_block_sizes",
    ],
}

_MODELS_OF_COMMON_LAYERS = "vllm.model_executor.models."
"""A model elsewhere, such as DeepSeek V4, may bring kinds of cache of its own."""
_SIGN_OF_ANOTHER_CACHE = re.compile(r"(?!max_window_layers).*(window|attention_chunk|index_topk)")
"""In a key of a model's configuration. Qwen's `max_window_layers` is set with no window too."""
_PLAIN_CACHE_TYPES = ("auto", "float16", "bfloat16", "fp8")


def hashing_by_flags(flags: Namespace, config: VllmConfig, speculative: Any) -> BlockHashing:
    """Has no block size, unless the flags are sure to be the engine's last word on it.

    An engine hashes at the greatest common divisor of the block sizes of its kinds of cache. Where
    there are several kinds, those sizes depend on its device and its kernels.
    """
    require_known("block_size")
    models = [config.model_config, speculative and speculative.draft_model_config]
    has_one_kind = (
        all(map(_has_only_full_attention, filter(None, models)))
        and flags.kv_cache_dtype.startswith(_PLAIN_CACHE_TYPES)  # Others skip some layers.
        and not flags.kv_cache_dtype_skip_layers
    )
    size = (flags.block_size or 0) * flags.decode_context_parallel_size if has_one_kind else 0
    return BlockHashing(
        flags.prefix_match_unit or size,
        flags.prefix_caching_hash_algo,
        _lookahead_tokens(config, speculative),
        flags.enable_tower_connector_lora,
    )


def speculative_config(flags: Namespace, config: VllmConfig) -> Any:
    """None without speculative decoding. Reads a draft model's configuration, if there is one."""
    engine_args = AsyncEngineArgs.from_cli_args(copy.deepcopy(flags))
    return engine_args.create_speculative_config(config.model_config, ParallelConfig())


async def hashing_of_engine(engine: Any, by_flags: BlockHashing) -> BlockHashing:
    """`engine` is an `AsyncLLM`. Its core reports this at start, but vLLM's client drops it."""
    report = await engine.engine_core.call_utility_async("_make_ready_response")
    if (how := report["prefix_hash_config"]) is None:  # It hashes no block.
        return by_flags
    return BlockHashing(
        how["hash_block_size"], how["hash_algo"], how["num_lookahead_tokens"], by_flags.tower_lora
    )


def _has_only_full_attention(model: ModelConfig) -> bool:
    text = model.hf_text_config
    module = getattr(model.registry.models.get(model.architecture), "module_name", "")
    return (
        module.startswith(_MODELS_OF_COMMON_LAYERS)
        and not (model.is_hybrid or model.is_attention_free or model.is_encoder_decoder)
        and not any(value for key, value in vars(text).items() if _SIGN_OF_ANOTHER_CACHE.match(key))
        and set(getattr(text, "layer_types", None) or ()) <= {"attention", "full_attention"}
    )


def _lookahead_tokens(config: VllmConfig, speculative: Any) -> int:
    if speculative is None:
        return 0
    config = copy.copy(config)
    config.speculative_config = speculative
    if at_least(0, 34):
        return config._resolve_num_hash_lookahead_tokens()
    return config.num_hash_lookahead_tokens
