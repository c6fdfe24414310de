"""The prefix-cache keys that a vLLM engine computes for a prompt, from vLLM's own functions."""

import os
from types import SimpleNamespace

from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.request import Request

from ..core.errors import RequestError
from ..core.requests import BlockHashing
from ..core.results import Rendered, in_prompt_order
from .fast.packed import PackedIds

_ALGORITHMS = ("sha256", "sha256_cbor", "xxhash", "xxhash_cbor")
_FIELD = "options.block_hashes"


def block_hashes(prompt: Rendered, how: BlockHashing, adapter: LoRARequest | None) -> list[bytes]:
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
    function = get_hash_fn_by_name(how.algorithm)
    try:
        init_none_hash(function)
    except ImportError as error:
        raise RequestError(f"The sidecar lacks a package: {error}", f"{_FIELD}.algorithm") from None
    engine = SimpleNamespace(
        lora_config=SimpleNamespace(enable_tower_connector_lora=how.tower_lora)
    )
    features = []
    for modality, index, span in in_prompt_order(prompt.features):
        assert prompt.features
        # The default algorithm pickles, which writes a repeated object differently. In the
        # engine each hash is a string of its own, decoded from a message.
        item_hash = prompt.features["mm_hashes"][modality][index].encode().decode()
        identifier = InputProcessor._get_mm_identifier(engine, item_hash, adapter)
        place = PlaceholderRange(span["offset"], span["length"])
        features.append(MultiModalFeatureSpec(None, modality, identifier, place))
    return Request(
        "",
        PackedIds(prompt.token_ids)[:],
        SamplingParams(),
        None,
        mm_features=features,
        lora_request=adapter,
        cache_salt=prompt.cache_salt,
        block_hasher=get_request_block_hasher(how.block_size, function, how.lookahead_tokens),
    ).block_hashes
