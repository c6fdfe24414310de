"""Paged attention. A cache is [blocks, KV heads, block size, head size]."""

from itertools import pairwise

import torch
from torch import Tensor

__all__ = [
    "cpu_attention_with_kv_cache",
    "cpu_attn_get_scheduler_metadata",
    "cpu_attn_reshape_and_cache",
]


def cpu_attn_get_scheduler_metadata(**_: object) -> Tensor:
    return torch.empty(0)  # The kernel's plan for its threads.


def cpu_attn_reshape_and_cache(
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    *_: object,
    **__: object,
) -> None:
    tokens = (slots >= 0).nonzero().flatten()
    blocks, places = slots[tokens] // keys.shape[2], slots[tokens] % keys.shape[2]
    keys[blocks, :, places] = key[tokens]
    values[blocks, :, places] = value[tokens]


def cpu_attention_with_kv_cache(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    scale: float,
    causal: bool,
    softcap: float,
    s_aux: Tensor | None,
    **_: object,
) -> None:
    if softcap or s_aux is not None or not causal:
        raise NotImplementedError("The CPU fall-back has only plain causal attention.")
    spans = pairwise(query_start_loc.tolist())
    for (start, end), length, blocks in zip(spans, seq_lens.tolist(), block_table, strict=False):
        used = blocks[: -(-length // key_cache.shape[2])]
        keys, values = (
            cache[used].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        # The queries are the sequence's last tokens.
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        queries = query[start:end].transpose(0, 1)[None]
        attended = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=scale, enable_gqa=True
        )
        output[start:end] = attended[0].transpose(0, 1)
