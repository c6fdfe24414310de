"""Starts servers by forking a process that has imported vLLM, since the import is most of a start.

This module imports only the standard library: a forked sidecar's front must stay as light as ever.
"""

import gc
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

COMMON_ARCHITECTURES = (
    "LlamaForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen2_5_VLForConditionalGeneration",
    "Idefics3ForConditionalGeneration",
)


class Launcher:
    """Runs `module`, which must do its imports and then call `serve_orders`."""

    def __init__(self, module, env):
        self._popen = subprocess.Popen(
            [sys.executable, "-m", module],
            env=os.environ | env,
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def fork(self, argv, env, log_path):
        order = [log_path, list(map(str, argv)), env]
        print(json.dumps(order), file=self._popen.stdin, flush=True)
        return Forked(self._popen.stdout.readline)


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, read_line):
        while not (line := read_line()).startswith("forked "):
            assert line, "the launcher has ended"
        self.pid = int(line.split()[1])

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

    def kill(self):
        self.send_signal(signal.SIGKILL)


def serve_orders(run):
    """Calls `run(argv)` in a new process for each order, and ends them all with the test run."""
    children = []
    gc.freeze()
    for line in sys.stdin:
        log_path, argv, env = json.loads(line)
        if pid := os.fork():
            children.append(pid)
            print("\nforked", pid, flush=True)
            continue
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for stream in (1, 2):
            os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), stream)
        os.environ.update(env)
        gc.enable()
        try:
            run(argv)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    for pid in children:
        os.kill(pid, signal.SIGKILL)
    os._exit(0)
