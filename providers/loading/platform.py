"""A vLLM platform for a process that renders and never runs a model."""

from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class RenderPlatform(CpuPlatform):
    """vLLM's CPU platform wants kernels and a Triton build that the PyPI wheel lacks."""

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        pass
