import os

from tokenside.providers.engine.cpu.platform import TorchCpuPlatform


class ForkingPlatform(TorchCpuPlatform):
    """vLLM spawns a CPU engine's core, since OpenMP's threads do not survive a fork.

    An engine of the tests has no such threads.
    """

    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
