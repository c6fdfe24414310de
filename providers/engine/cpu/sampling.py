"""Sampling. `rows` gives each row of logits its request's row in the other tables."""

import math

import torch
from torch import Tensor

__all__ = ["apply_logit_bias_cpu", "gumbel_sample_cpu"]


def gumbel_sample_cpu(
    logits: Tensor,
    rows: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *_: object,
) -> Tensor:
    chosen = logits.argmax(-1)
    for index, row in enumerate(rows.tolist()):
        if temperature := float(temperatures[row]):
            # From the seed and the position alone, so that the rest of the batch has no effect.
            seed = hash((int(seeds[row]), int(positions[index])))
            noise = torch.empty(logits.shape[1], dtype=torch.float64)
            noise.exponential_(generator=torch.Generator().manual_seed(seed))
            scores = logits[index] / (temperature if apply_temperature else 1)
            chosen[index] = (scores - noise.log()).argmax()
    return chosen


def apply_logit_bias_cpu(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed: Tensor,
    bias_counts: Tensor,
    biased: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    stop_counts: Tensor,
    may_restore: Tensor,
    stops: Tensor,
    _: bool,
) -> None:
    for scores, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=False):
        if len(ids := allowed[row, : allowed_counts[row]]):
            kept = scores[ids]
            scores.fill_(-math.inf)[ids] = kept
        scores[biased[row, : bias_counts[row]]] += biases[row, : bias_counts[row]]
        if position + 1 < min_lengths[row]:
            ids = stops[row, : stop_counts[row]]
            kept, scores[ids] = scores[ids], -math.inf
            if may_restore[row] and scores.max() == -math.inf:  # A grammar allows only stopping.
                scores[ids] = kept
