"""A batch's bookkeeping.

`rows` gives each request of the batch its row in the runner's tables, and `starts` the index of
its first token in the batch. vLLM passes all arguments by position.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

__all__ = [
    "combine_sampled_and_draft_tokens_cpu",
    "compute_slot_mapping_cpu",
    "gather_block_table_cpu",
    "get_prompt_logprobs_token_ids_cpu",
    "post_update_cpu",
    "prepare_pos_seq_lens_cpu",
    "prepare_prefill_inputs_cpu",
]


def _requests(rows: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    bounds = starts.tolist()
    return zip(rows.tolist(), bounds, bounds[1:], strict=False)


def gather_block_table_cpu(
    table: Tensor, out: Tensor, rows: Tensor, counts: Tensor, _: int
) -> None:
    for index, row in enumerate(rows.tolist()):
        out[index, : counts[row]] = table[row, : counts[row]]


def compute_slot_mapping_cpu(
    table: Tensor,
    slots: Tensor,
    rows: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    slots.fill_(padding)
    for row, start, end in _requests(rows, starts) if enabled else ():
        places = positions[start:end]
        slots[start:end] = table[row, places // block_size] * block_size + places % block_size


def prepare_prefill_inputs_cpu(
    inputs: Tensor,
    following: Tensor,
    rows: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prompt_sizes: Tensor,
    computed: Tensor,
) -> None:
    for row, start, end in _requests(rows, starts):
        done, size = int(computed[row]), int(prompt_sizes[row])
        if done < size:
            stop = done + end - start
            inputs[start:end] = tokens[row, done:stop]
            following[0, row] = tokens[row, stop] if stop < size else 0


def get_prompt_logprobs_token_ids_cpu(
    count: int, starts: Tensor, rows: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    targets = torch.zeros(count, dtype=torch.int64)
    for row, start, end in _requests(rows, starts):
        following = tokens[row, int(computed[row]) + 1 :][: end - start]
        targets[start : start + len(following)] = following
    return targets


def prepare_pos_seq_lens_cpu(
    rows: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths.zero_()
    for index, (row, start, end) in enumerate(_requests(rows, starts)):
        done = int(computed[row])
        lengths[index] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


def combine_sampled_and_draft_tokens_cpu(
    inputs: Tensor,
    rows: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prompt_sizes: Tensor,
    *_drafts: object,
) -> Tensor:
    """Feeds back each answer's last token, and gives the places whose logits are needed."""
    last = starts[1 : len(rows) + 1].long() - 1
    answering = lengths > prompt_sizes[rows]
    inputs[last[answering]] = last_sampled[rows[answering], 0].to(inputs.dtype)
    return last


def post_update_cpu(
    rows: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    _rejected: Tensor,
    starts: Tensor,
    tokens: Tensor,
    lengths: Tensor,
) -> None:
    for index, (row, start, end) in enumerate(_requests(rows, starts)):
        computed[row] += end - start
        if sampled_counts[index]:
            token = int(sampled[index, 0])
            last_sampled[row] = tokens[row, lengths[row]] = token
            lengths[row] += 1
            if token_counts is not None:
                token_counts[row, token] += 1
