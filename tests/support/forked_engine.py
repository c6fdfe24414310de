"""The launcher of stock `vllm serve` engines. Each would import vLLM twice, once for its core."""

import os
from importlib import import_module

from tokenside.providers.loading.environment import CPU_ENGINE_ENVIRONMENT, use_platform

from .forking import serve_orders
from .stock import import_the_command, run_the_command


def _do_imports():
    os.environ.update(CPU_ENGINE_ENVIRONMENT, OMP_NUM_THREADS="1", VLLM_NO_USAGE_STATS="1")
    use_platform("tests.support.forking_platform.ForkingPlatform")
    import_the_command()
    import_module("tokenside.providers.engine.cpu.worker")


if __name__ == "__main__":
    serve_orders(_do_imports, run_the_command)
