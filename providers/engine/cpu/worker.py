"""vLLM's CPU worker, in the engine's process, with PyTorch in place of the missing kernels."""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker

from ...upstream.generation.cpu_kernels import supply_cpu_kernels
from . import attention, batch, sampling


class TorchCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for module in (attention, batch, sampling):
            supply_cpu_kernels({name: getattr(module, name) for name in module.__all__})
        super().__init__(*args, **kwargs)
