"""The servers that the benchmark compares, each with one connection to it."""

import http.client
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import psutil

from tests.support.processes import BIN, STOCK_ENV, Process, Sidecar, free_port
from tests.support.vocabularies import package_file

from .workloads import BATCH_SIZE, MODEL_NAME

_FLAGS = ("--served-model-name", MODEL_NAME, "--tool-call-parser", "hermes")
PYTHON_FLAGS = (*_FLAGS, "--enable-auto-tool-choice")
Answer = tuple[list[int], list[str]]
"""Token IDs and image hashes."""


@cache
def folder(name: str) -> str:
    """Built in another process, so that this one shares no pages of torch with the servers."""
    command = [sys.executable, "-m", "tests.support.folders", name]
    return subprocess.check_output(command, text=True).strip()


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime((~pid << 3) | 2)  # Linux's clock ID for a process's CPU time.


class Contender:
    def __init__(self, server: Process) -> None:
        self.server = server
        self._connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)

    def connect(self) -> None:
        """Again before each round: servers close idle connections."""
        self._connection.close()
        self._connection.connect()

    def send(self, body: bytes) -> Any:
        headers = {"Content-Type": "application/json"}
        self._connection.request("POST", "/v1/chat/completions/render", body, headers)
        reply = self._connection.getresponse()
        data = reply.read()
        assert reply.status == 200, data[:500]
        return data

    def calls(self, bodies: list[bytes], batched: bool) -> Iterator[list[Any]]:
        """The replies of each call. The HTTP routes have no batches."""
        return ([self.send(body)] for body in bodies)

    def answer(self, reply: Any) -> Answer:
        parsed = json.loads(reply)
        features = parsed.get("features")
        return parsed["token_ids"], features["mm_hashes"]["image"] if features else []

    def cpu(self) -> list[float]:
        """Of each process, the first being the one that listens."""
        return [cpu_seconds(process.pid) for process in self.server.processes()]

    def memory_mb(self) -> float:
        total = 0
        for process in self.server.processes():
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total / 1e6


class OverGrpc(Contender):
    server: Sidecar

    def send(self, body: bytes) -> Any:
        return self.server.client.chat(body)

    def calls(self, bodies: list[bytes], batched: bool) -> Iterator[list[Any]]:
        if not batched:
            return super().calls(bodies, batched)
        batches = (bodies[at : at + BATCH_SIZE] for at in range(0, len(bodies), BATCH_SIZE))
        return ([one.prompts[0] for one in self.server.client.batch(some)] for some in batches)

    def answer(self, reply: Any) -> Answer:
        return reply.token_ids[:], [feature.hash for feature in reply.features]


def _peer(command: list[Any], env: dict[str, str]) -> Contender:
    port = free_port()
    return Contender(Process([*command, "--host", "127.0.0.1", "--port", port], port, env))


def stock(model: str) -> Contender:
    quiet = "--disable-uvicorn-access-log"
    return _peer([BIN / "vllm", "launch", "render", model, *PYTHON_FLAGS, quiet], STOCK_ENV)


def rust(model: str) -> Contender:
    command = [package_file("vllm", "vllm-rs"), "render", model, *_FLAGS, "--max-model-len", 131072]
    return _peer(command, {"VLLM_LOGGING_LEVEL": "WARNING"})


OURS, OURS_HTTP, STOCK, RUST = (
    "Tokenside",
    "Tokenside, HTTP",
    "vllm launch render",
    "vllm-rs render",
)
CONTENDERS: dict[str, Callable[[str], Contender]] = {
    STOCK: stock,
    RUST: rust,
    OURS: lambda model: OverGrpc(Sidecar(model, *PYTHON_FLAGS)),
    OURS_HTTP: lambda model: Contender(Sidecar(model, *PYTHON_FLAGS)),
}
