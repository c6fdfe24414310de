"""vLLM's CPU worker, in the engine's process, with PyTorch in place of the missing kernels."""

from typing import Any

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker

from . import attention, batch, sampling


class TorchCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for module in (attention, batch, sampling):
            for name in module.__all__:
                setattr(_cpu_ops, name, getattr(module, name))
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # It only binds to a NUMA node.
        super().__init__(*args, **kwargs)
