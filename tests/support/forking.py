"""Starts servers by forking a process that has imported vLLM, since the import is most of a start.

This module imports only the standard library: a forked sidecar's front must stay as light as ever.
"""

import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path

SIDECARS, STOCK = "tests.support.forked_sidecar", "tests.support.stock"
ENGINES = "tests.support.forked_engine"
"""The launchers: modules that call `serve_orders`."""
_FOLDER = "TEST_LAUNCHERS"
COMMON_ARCHITECTURES = (
    "LlamaForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen2_5_VLForConditionalGeneration",
    "Idefics3ForConditionalGeneration",
)


@contextmanager
def launchers():
    """They serve this process and its children, and import nothing until their first order."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        os.environ[_FOLDER] = folder
        for module in (SIDECARS, STOCK, ENGINES):
            with socket.create_server(f"{folder}/{module}", family=socket.AF_UNIX) as listener:
                command = [sys.executable, "-m", module, str(listener.fileno())]
                how = {"stdin": subprocess.PIPE, "pass_fds": [listener.fileno()]}
                running.enter_context(
                    subprocess.Popen(command, cwd=Path(__file__).parents[2], **how)
                )
        yield


def has_launchers():
    return _FOLDER in os.environ


def wake(launcher):
    """Has it begin its imports. Gives a connection for an order."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"{os.environ[_FOLDER]}/{launcher}")
    return connection


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, launcher, argv, env, log_path):
        with wake(launcher) as connection, connection.makefile("rw") as stream:
            print(json.dumps([list(map(str, argv)), env, log_path]), file=stream, flush=True)
            self.pid = int(stream.readline())

    def poll(self):
        """The launcher never reaps a child, so its ID stays its own, and /proc has its status."""
        state, *_, status = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        has_ended = state == "Z" and len(os.listdir(f"/proc/{self.pid}/task")) == 1
        return os.waitstatus_to_exitcode(int(status)) if has_ended else None

    def wait(self, timeout=400):
        deadline = time.monotonic() + timeout
        while (status := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.01)
        return status

    def send_signal(self, number):
        os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def serve_orders(do_imports, run):
    """Calls `run(argv)` in a new process for each order, and ends them all with the test run."""
    listener, children = socket.socket(fileno=int(sys.argv[1])), []
    gc.disable()
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        if not gc.get_freeze_count():
            do_imports()
            gc.freeze()
        with listener.accept()[0] as connection, connection.makefile("rw") as stream:
            if not (order := stream.readline()):
                continue
            if pid := os.fork():
                children.append(pid)
                print(pid, file=stream, flush=True)
                continue
        listener.close()
        _run_and_exit(run, *json.loads(order))
    for pid in children:
        os.kill(pid, signal.SIGKILL)
    os._exit(0)


def _run_and_exit(run, argv, env, log_path):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update(env)
    gc.enable()
    try:
        run(argv)
        sys.stdout.flush()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
