"""An engine's hashing of a request's blocks, outside an engine."""

from types import SimpleNamespace

from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.request import Request

from ....core.packed_ids import PackedIds
from ....core.requests import BlockHashing
from ....core.results import Digests, Rendered, in_prompt_order

FOLLOWS = {
    "block_hashes": [
        "vllm.v1.core.kv_cache_utils:generate_block_hash_extra_keys",
        "vllm.v1.core.kv_cache_utils:_gen_mm_extra_hash_keys",
        "vllm.v1.core.kv_cache_utils:_gen_lora_extra_hash_keys",
        "vllm.v1.engine.input_processor:InputProcessor._get_mm_identifier",
        "vllm.v1.core.kv_cache_utils:get_request_block_hasher",
        "vllm.v1.core.kv_cache_utils:generate_lookahead_block_hash_extra_keys",
    ],
}

_media_identifier = InputProcessor._get_mm_identifier
_SAMPLING = SamplingParams()


def hash_blocks(
    prompt: Rendered,
    how: BlockHashing,
    adapter: LoRARequest | None,
    cache_salt: str | None,
    first: Digests | None = None,
) -> Digests:
    """`first` has the hashes that are known. Raises `ImportError` if a package is missing."""
    function = get_hash_fn_by_name(how.algorithm)
    init_none_hash(function)
    # vLLM goes on from the hashes that a request has, and needs no block before the last of them.
    skipped = (len(first) - 1) * how.block_size if first else 0
    request = Request(
        "",
        PackedIds(prompt.token_ids)[skipped:],
        _SAMPLING,
        None,
        mm_features=_media(prompt, how, adapter, skipped),
        lora_request=adapter,
        cache_salt=cache_salt,
    )
    request.block_hashes = [first.data[-first.size :]] if first else []
    new = get_request_block_hasher(how.block_size, function, how.lookahead_tokens)(request)
    if first:
        return Digests(b"".join([first.data, *new]), first.size)
    return Digests(b"".join(new), len(new[0]) if new else 8)


def _media(
    prompt: Rendered, how: BlockHashing, adapter: LoRARequest | None, skipped: int
) -> list[MultiModalFeatureSpec]:
    if not prompt.features:
        return []
    # An `InputProcessor` needs an engine's whole configuration, and this method reads one setting.
    input_processor = SimpleNamespace(
        lora_config=SimpleNamespace(enable_tower_connector_lora=how.tower_lora)
    )
    media = []
    for modality, index, span in in_prompt_order(prompt.features):
        if span["offset"] + span["length"] <= skipped:
            continue
        # The default algorithm pickles, which writes a repeated object differently. In the
        # engine each hash is a string of its own, decoded from a message.
        item_hash = prompt.features["mm_hashes"][modality][index].encode().decode()
        identifier = _media_identifier(input_processor, item_hash, adapter)
        place = PlaceholderRange(span["offset"] - skipped, span["length"])
        media.append(MultiModalFeatureSpec(None, modality, identifier, place))
    return media
