"""Where vLLM's CPU worker looks for its compiled kernels."""

from collections.abc import Callable, Mapping

import torch
from vllm import _cpu_ops


def supply_cpu_kernels(kernels: Mapping[str, Callable[..., object]]) -> None:
    """Changes vLLM for the whole process, so call it only in an engine's own."""
    for name, kernel in kernels.items():
        setattr(_cpu_ops, name, kernel)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None  # It only binds to a NUMA node.
