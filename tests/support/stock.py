"""Stock `vllm launch render` servers, forked from one process so that vLLM is imported once."""

import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import psutil

from tokenside.providers.upstream.version import INSTALLED, at_least

from .folders import ROOT
from .processes import STOCK_ENV, Process, free_port, wait_for


@cache
def _launcher():
    return subprocess.Popen(
        [sys.executable, "-m", "tests.support.stock"],
        env=os.environ
        | STOCK_ENV
        | {"VLLM_CACHE_ROOT": str(ROOT / ".cache" / f"vllm-{INSTALLED}")},
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


class Stock(Process):
    def __init__(self, model, *flags, env=None):
        self.port = self.probe_port = free_port()
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        argv = ["launch", "render", model, "--host", "127.0.0.1", "--port", str(self.port), *flags]
        print(json.dumps([self._log.name, argv, env or {}]), file=_launcher().stdin, flush=True)
        self._process = psutil.Process(int(_launcher().stdout.readline()))

    def wait_ready(self, seconds=400):
        def ready():
            assert self._process.status() != psutil.STATUS_ZOMBIE, self.log[-4000:]
            return self.health() == 200

        wait_for(ready, seconds, "stock vLLM's readiness")
        return self

    def stop(self):
        self._process.kill()


def _fill_inspection_cache(model):
    """What vLLM would otherwise start a second interpreter to work out, and save the same way."""
    from vllm.model_executor.models.registry import ModelRegistry, _ModelInfo

    config = Path(model, "config.json")
    names = [
        "LlamaForCausalLM",
        "Idefics3ForConditionalGeneration",
        "PixtralForConditionalGeneration",
    ]
    for name in json.loads(config.read_text())["architectures"] if config.exists() else names:
        if not (entry := ModelRegistry.models.get(name)):  # vLLM knows it by another name.
            continue
        info = _ModelInfo.from_model_cls(entry.load_model_cls())
        if at_least(0, 34):
            module_hash = entry._get_module_hash()
        else:
            module_hash = entry._get_modelinfo_module_hash(
                Path(find_spec(entry.module_name).origin)
            )
        entry._save_modelinfo_to_cache(info, module_hash)


def _serve_orders():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    gc.disable()
    import vllm.entrypoints.cli.benchmark.main
    import vllm.entrypoints.cli.launch
    import vllm.entrypoints.cli.main
    import vllm.entrypoints.cli.serve

    children = []
    for line in sys.stdin:
        log, argv, env = json.loads(line)
        if pid := os.fork():
            children.append(pid)
            print(pid, file=replies, flush=True)
            continue
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
        os.environ.update(env)
        gc.freeze()
        gc.enable()
        _fill_inspection_cache(argv[2])
        sys.argv = ["vllm", *argv]
        vllm.entrypoints.cli.main.main()
        os._exit(0)
    for pid in children:
        os.kill(pid, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    _serve_orders()
