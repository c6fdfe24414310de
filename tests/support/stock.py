"""Stock `vllm launch render` servers, forked from one process so that vLLM is imported once."""

import json
import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from tokenside.providers.upstream.version import INSTALLED, at_least

from .folders import ROOT
from .forking import COMMON_ARCHITECTURES, STOCK, serve_orders
from .processes import STOCK_ENV, Process, free_port


class Stock(Process):
    def __init__(self, model, *flags, env=None):
        port = free_port()
        argv = ["launch", "render", model, "--host", "127.0.0.1", "--port", port, *flags]
        super().__init__(argv, port, env, forked_by=STOCK)

    def stop(self):
        self.popen.kill()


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


def _do_imports():
    os.environ.update(STOCK_ENV)
    import_the_command()


def import_the_command():
    os.environ["VLLM_CACHE_ROOT"] = str(ROOT / ".cache" / f"vllm-{INSTALLED}")
    import vllm.entrypoints.cli.benchmark.main
    import vllm.entrypoints.cli.launch
    import vllm.entrypoints.cli.serve

    for name in COMMON_ARCHITECTURES:
        vllm.ModelRegistry.models[name].load_model_cls()


def run_the_command(argv):
    from vllm.entrypoints.cli.main import main

    with suppress(AttributeError):  # On an untested vLLM, the start then takes longer.
        _fill_inspection_cache(argv[1 if argv[0] == "serve" else 2])
    sys.argv = ["vllm", *argv]
    main()


if __name__ == "__main__":
    serve_orders(_do_imports, run_the_command)
