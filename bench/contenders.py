"""The servers that the benchmark compares, each with one connection to it."""

import http.client
import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil

from tests.support.folders import BUILDERS
from tests.support.pair import ROUTES
from tests.support.processes import BIN, STOCK_ENV, Process, Sidecar, free_port
from tests.support.typed import to_typed
from tests.support.vocabularies import package_file

from .conversations import MODEL_NAME
from .workloads import BATCH_SIZE, MODELS, Workload

OURS, STOCK, RUST = "Tokenside", "vllm launch render", "vllm-rs render"
Answer = tuple[list[int], list[str]]
"""Token IDs, and the sorted hashes of the media."""
Call = Callable[[], list[Any]]
"""Sends what is already encoded, and gives a reply for each request."""


@cache
def folder(name: str) -> str:
    """Built in another process, so that this one shares no pages of torch with the servers."""
    name = (name in MODELS and MODELS[name].folder) or name
    with_whole_vocabulary = f"{name}-whole" if f"{name}-whole" in BUILDERS else name
    command = [sys.executable, "-m", "tests.support.folders", with_whole_vocabulary]
    return subprocess.check_output(command, text=True).strip()


def python_flags(model: str) -> tuple[str, ...]:
    return (
        *_flags(model, MODELS[model].tool_parser),
        "--enable-auto-tool-choice",
        *MODELS[model].more_flags,
    )


def _flags(model: str, tool_parser: str) -> tuple[str, ...]:
    return (
        "--served-model-name",
        MODEL_NAME,
        "--tool-call-parser",
        tool_parser,
        *MODELS[model].flags,
    )


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime((~pid << 3) | 2)  # Linux's clock ID for a process's CPU time.


def encoded(body: dict) -> bytes:
    return json.dumps(body).encode()


class Refused(Exception):
    pass


class Contender:
    def __init__(self, server: Process) -> None:
        self.server = server
        self._connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)

    def connect(self) -> None:
        """Again before each round: servers close idle connections."""
        self._connection.close()
        self._connection.connect()

    def calls(self, workload: Workload, chats: list[dict]) -> list[Call]:
        """The HTTP routes have no batches, typed fields or block hashes."""
        return [partial(self._post, workload.api, encoded(workload.rewrite(c))) for c in chats]

    def send(self, api: str, body: bytes) -> Any:
        return self._post(api, body)[0]

    def answer(self, reply: Any) -> Answer:
        """Of a completion's prompts, only the first."""
        reply = reply[0] if isinstance(reply, list) else reply
        if not isinstance(reply, bytes | str):
            return reply.token_ids[:], sorted(feature.hash for feature in reply.features)
        parsed = json.loads(reply)
        parsed = parsed[0] if isinstance(parsed, list) else parsed
        hashes = (parsed.get("features") or {}).get("mm_hashes", {})
        return parsed["token_ids"], sorted(one for some in hashes.values() for one in some)

    def cpu(self) -> list[float]:
        """Of each process, the first being the one that listens."""
        return [cpu_seconds(process.pid) for process in self.server.processes()]

    def memory_mb(self) -> float:
        total = 0
        for process in self.server.processes():
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total / 1e6

    def _post(self, api: str, body: bytes) -> list[bytes]:
        self._connection.request("POST", ROUTES[api], body, {"Content-Type": "application/json"})
        reply = self._connection.getresponse()
        data = reply.read()
        if reply.status != 200:
            raise Refused(data[:500])
        return [data]


class PlainChatOnly(Contender):
    def calls(self, workload: Workload, chats: list[dict]) -> list[Call]:
        return [partial(self._post, "chat", encoded(chat)) for chat in chats]


class OverGrpc(Contender):
    server: Sidecar

    def send(self, api: str, body: bytes) -> Any:
        return getattr(self.server.client, api)(body)

    def calls(self, workload: Workload, chats: list[dict]) -> list[Call]:
        if workload.transport == "http":
            return super().calls(workload, chats)
        client, encode = self.server.client, to_typed if workload.transport == "typed" else encoded
        bodies = [encode(workload.rewrite(chat)) for chat in chats]
        if workload.transport == "batch":
            batches = [bodies[at : at + BATCH_SIZE] for at in range(0, len(bodies), BATCH_SIZE)]
            return [lambda b=some: [one.prompts[0] for one in client.batch(b)] for some in batches]
        hashes = (
            {"block_hashes": {"block_size": workload.block_size}} if workload.block_size else {}
        )
        send = partial(getattr(client, workload.api), **hashes)
        return [lambda body=body: [send(body)] for body in bodies]


def _listening(command: list[Any], env: dict[str, str]) -> Process:
    port = free_port()
    return Process([*command, "--host", "127.0.0.1", "--port", port], port, env)


def stock(model: str) -> Contender:
    command = [BIN / "vllm", "launch", "render", folder(model), *python_flags(model)]
    return Contender(_listening([*command, "--disable-uvicorn-access-log"], STOCK_ENV))


def rust(model: str) -> Contender | None:
    if (own := MODELS[model].rust_flags) is None:
        return None
    parser = MODELS[model].tool_parser.replace("openai", "auto")  # Its Harmony has no such name.
    command = [
        package_file("vllm", "vllm-rs"),
        "render",
        folder(model),
        *_flags(model, parser),
        *own,
    ]
    command += ["--max-model-len", MODELS[model].context]
    return PlainChatOnly(_listening(command, {"VLLM_LOGGING_LEVEL": "WARNING"}))


def tokenside(
    model: str, program: Path = BIN / "tokenside", more_flags: tuple[str, ...] = ()
) -> Contender:
    flags = *python_flags(model), "--workers", "2", *more_flags
    return OverGrpc(Sidecar(folder(model), *flags, launcher=(program,)))


CONTENDERS: dict[str, Callable[[str], Contender | None]] = {
    STOCK: stock,
    RUST: rust,
    OURS: tokenside,
}
