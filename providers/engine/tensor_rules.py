"""Tells whether tensors could be this model's for a span. Wrong ones would kill the engine.

The rules are learnt at start, from what the real processor makes of a few items.
"""

from collections.abc import Sequence
from fractions import Fraction

import torch
from vllm.multimodal.inputs import MultiModalFlatField, MultiModalKwargsItem

Sample = tuple[MultiModalKwargsItem, int]
"""An item's tensors, and the number of embeddings in its span."""


class TensorRules:
    def __init__(self, samples: Sequence[Sample], merge_size: int) -> None:
        first, *others = (_facts(*sample) for sample in samples)
        self._fields = set(samples[0][0])
        self._always = {k: v for k, v in first.items() if all(o.get(k) == v for o in others)}
        self._merge_size = merge_size

    def fault(self, item: MultiModalKwargsItem, embeddings: int) -> str | None:
        if set(item) != self._fields:
            return f"they must be {', '.join(sorted(self._fields))}"
        facts = _facts(item, embeddings)
        for name, value in self._always.items():
            if facts.get(name) != value:
                return f"{name} is {facts.get(name)}, where the processor gives {value}"
        for name in item.keys() & {"image_grid_thw", "video_grid_thw", "grid_thws"}:
            frames, *sides = item[name].data.tolist()
            if (frames != 1 and name != "video_grid_thw") or any(
                side % self._merge_size for side in sides
            ):
                return f"{name} is not a grid of merged patches"
        return None


def _facts(item: MultiModalKwargsItem, embeddings: int) -> dict[str, object]:
    facts: dict[str, object] = {}
    grows = False
    for key, element in item.items():
        data, field = element.data, element.field
        facts[f"the kind of {key}"] = type(data).__name__, type(field).__name__, field.keep_on_cpu
        if not isinstance(data, torch.Tensor):
            continue
        facts[f"the type of {key}"] = data.dtype
        facts[f"the rank of {key}"] = data.ndim
        sizes = dict(enumerate(data.shape))
        if isinstance(field, MultiModalFlatField):  # Patches or tiles, one after the other.
            facts[f"the joined dimension of {key}"] = field.dim
            rows = sizes.pop(field.dim, 0)
            facts[f"the size of {key} for each token of the span"] = Fraction(rows, embeddings)
            grows = True
        elif not data.is_floating_point() and data.numel() <= 4:  # A grid, or a count of tiles.
            facts[f"the product of {key} for each token"] = Fraction(int(data.prod()), embeddings)
            facts[f"whether {key} is within bounds"] = bool(((data > 0) & (data < 1 << 15)).all())
        elif data.numel() <= 4:  # Such as the seconds between two frames, which enter positions.
            facts[f"whether {key} is within bounds"] = bool(((data > 0) & (data < 1 << 10)).all())
        elif not data.is_floating_point() and data.dtype is not torch.uint8:  # Those are pixels.
            facts[f"whether {key} is a mask"] = bool(((data == 0) | (data == 1)).all())
        facts |= {f"dimension {index} of {key}": size for index, size in sizes.items()}
    if not grows:
        facts["the number of embeddings"] = embeddings
    return facts
