"""Real server processes on loopback, for tests and benchmarks."""

import http.client
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tokenside.client import RenderClient

from .forking import SIDECARS, STOCK, Forked, has_launchers, wake

BIN = Path(sys.executable).parent
STOCK_ENV = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_NO_USAGE_STATS": "1",
}
SIDECAR = shlex.split(os.environ.get("TEST_SIDECAR", "")) or [BIN / "tokenside"]
"""The command under test. The variable lets an image's own files stand in."""
_handed_out = set()
# prometheus_client's parser is too slow for tests that poll.
_SAMPLE, _LABEL = re.compile(r"^([\w:]+)(.*) (\S+)$", re.M), re.compile(r'(\w+)="((?:\\.|[^"])*)"')
_PATH_SERIES = re.compile(
    r'^tokenside_fast_path(?:_fallbacks)?_total{path="(\w+)"(?:,reason="(\w+)")?} (.+)$', re.M
)


def free_port():
    """Below the ephemeral range, and apart for each test process: servers bind it seconds later."""
    base = 10000 + os.getpid() % 100 * 200
    for port in range(base, 32000):
        if port not in _handed_out:
            with suppress(OSError), socket.create_server(("127.0.0.1", port)):
                _handed_out.add(port)
                return port
    raise RuntimeError("no free port")


def wait_for(condition, seconds=30, what="the condition"):
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, f"{what} did not hold within {seconds} s"
        time.sleep(0.01 if waited < 1 else 0.05)
    return value


def http_call(port, path, body=None, headers=None, context=None, method=None):
    """The status, the body and the headers. A body that is not bytes is sent as JSON."""
    if body is not None and not isinstance(body, bytes):
        body = json.dumps(body).encode()
    if context:
        connection = http.client.HTTPSConnection("localhost", port, timeout=120, context=context)
    else:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        headers = {"Content-Type": "application/json"} | (headers or {})
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        reply = connection.getresponse()
        return reply.status, reply.read(), reply.headers
    finally:
        connection.close()


def tokenside(*args, stdin=b"", env=None):
    done = subprocess.run(
        [BIN / "tokenside", *map(str, args)],
        input=stdin,
        capture_output=True,
        timeout=300,
        env=os.environ | (env or {}),
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


class Process:
    """A server with `GET /health` on `port`."""

    def __init__(self, command, port, env=None, cwd=None, forked_by=None):
        self.port = self.probe_port = port
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.started = time.monotonic()
        if forked_by:
            self.popen = Forked(forked_by, command, env or {}, self._log.name)
            return
        self.popen = subprocess.Popen(
            [str(part) for part in command],
            env=os.environ | (env or {}),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def health(self):
        with suppress(OSError):
            return http_call(self.probe_port, "/health")[0]

    def wait_ready(self, seconds=400):
        def ready():
            assert self.popen.poll() is None, self.log[-4000:]
            return self.health() == 200

        wait_for(ready, seconds, "readiness")
        self.start_seconds = time.monotonic() - self.started
        return self

    def post(self, path, body, headers=None):
        status, data, _ = http_call(self.port, path, body, headers)
        return status, json.loads(data)

    def processes(self):
        root = psutil.Process(self.popen.pid)
        return [root, *root.children(recursive=True)]

    def metrics(self):
        """By name and label values: `metrics()["tokenside_requests_total", "OK", "Tokenize"]`."""
        text = http_call(self.probe_port, "/metrics")[1].decode()
        return Samples(
            ((name, *(value for _, value in sorted(_LABEL.findall(labels)))), float(number))
            for name, labels, number in _SAMPLE.findall(text)
        )

    def stop(self):
        if self.popen.poll() is None:
            family = self.processes()
            self.popen.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self.popen.wait(20)
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.popen.wait()

    def __enter__(self):
        try:
            return self.wait_ready()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *_):
        self.stop()


class Samples(dict):
    def __missing__(self, key):
        return 0 if isinstance(key, tuple) else self[key,]


def run_forked(*argv, env=None):
    """The status and the output of a `serve` command that is to fail, or of `-m MODULE`."""
    process = Process(argv, None, env, forked_by=SIDECARS)
    return process.popen.wait(), process.log


def failed_start(*args, env=None):
    """What `tokenside serve` prints as it refuses to start."""
    status, log = run_forked("serve", *args, "--grpc", "127.0.0.1:0", "--http", "off", env=env)
    assert status == 1, log
    return log


class Sidecar(Process):
    def __init__(self, model, *flags, env=None, launcher=None, cwd=None):
        """Under pytest it is forked, unless it has a `launcher`. Imports then do not see `env`."""
        port, self.address = free_port(), f"127.0.0.1:{free_port()}"
        listeners = ["--grpc", self.address, "--http", f"127.0.0.1:{port}"]
        command = ["serve", model, *listeners, "--workers", "1", *flags]
        if launcher or cwd or "TEST_SIDECAR" in os.environ or not has_launchers():
            super().__init__([*(launcher or SIDECAR), *command], port, env, cwd)
        else:
            wake(STOCK).close()  # So that the two launchers import side by side.
            super().__init__(command, port, env, forked_by=SIDECARS)
        self.client = RenderClient(self.address, timeout=120)

    def path_counts(self):
        """How often each fast path ran, and each (path, reason) stepped aside. Quick to read."""
        names = "name[]=tokenside_fast_path_total&name[]=tokenside_fast_path_fallbacks_total"
        text = http_call(self.probe_port, f"/metrics?{names}")[1].decode()
        return Counter(
            {
                (path, reason) if reason else path: float(count)
                for path, reason, count in _PATH_SERIES.findall(text)
            }
        )

    def workers(self):
        (parent,) = psutil.Process(self.popen.pid).children()
        with suppress(psutil.NoSuchProcess):
            return [child for child in parent.children() if child.status() != psutil.STATUS_ZOMBIE]
        return self.workers()

    def replace_the_workers(self):
        old = self.workers()
        for worker in old:
            worker.kill()
        wait_for(lambda: len(set(self.workers()) - set(old)) == len(old))

    def stop(self):
        self.client.close()
        super().stop()
