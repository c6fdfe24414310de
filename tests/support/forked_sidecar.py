"""The launcher of sidecars whose parent process has imported vLLM before it is asked for.

For each order it forks the parent, and then becomes a new interpreter that runs the real command as
the front. That front is handed the waiting parent in place of starting one. So the processes and
their tree are those of `tokenside serve`.
"""

import os
import runpy
import socket
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace

from .forking import COMMON_ARCHITECTURES, serve_orders


def _do_imports():
    from tokenside.core.settings import Limits
    from tokenside.providers.loading.environment import prepare_for_rendering

    environment = os.environ.copy()
    prepare_for_rendering(Limits().max_image_pixels)
    import_module("tokenside.sidecar.worker.main")
    for name in COMMON_ARCHITECTURES:
        import_module("vllm").ModelRegistry.models[name].load_model_cls()
    import_module("vllm.model_executor.layers.quantization").get_quantization_config("awq")
    known_code = import_module("tokenside.providers.upstream.followed.known_code")
    for part in {one.part for one in known_code.all_followed()}:
        known_code.changed_for(part)  # Its result is cached.
    os.environ.clear()
    os.environ.update(environment)  # Each parent prepares it again, from its own flags.


def _start(argv):
    if argv[0] == "-m":  # A script that renders in its own process.
        sys.argv = argv[1:]
        runpy.run_module(argv[1], run_name="__main__")
        return
    fronts_end, parents_end = socket.socketpair()
    if parent := os.fork():
        fronts_end.set_inheritable(True)
        command = [sys.executable, "-m", __spec__.name, str(parent), str(fronts_end.fileno())]
        os.execv(sys.executable, [*command, *argv])
    fronts_end.close()
    os.setsid()
    if descriptors := socket.recv_fds(parents_end, 1, 4)[1]:
        out, err, *passed = descriptors
        os.dup2(out, 1)
        os.dup2(err, 2)
        import_module("tokenside.sidecar.parent.main").main(*passed)


def _run_front(parent, link, *argv):
    from tokenside.cli.main import main

    class WaitingParent(subprocess.Popen):
        def __init__(self, command, pass_fds, **options):
            socket.send_fds(socket.socket(fileno=int(link)), [b"!"], [1, 2, *pass_fds])
            super().__init__(command)

        def _execute_child(self, *_):
            self.pid = int(parent)

    own_subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": WaitingParent})
    import_module("tokenside.sidecar.front.parent_link").subprocess = own_subprocess
    sys.argv = ["tokenside", *argv]
    main()


if __name__ == "__main__":
    _run_front(*sys.argv[1:]) if sys.argv[2:] else serve_orders(_do_imports, _start)
