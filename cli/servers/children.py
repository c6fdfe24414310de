"""Runs another `tokenside` server as a child process, and shows its progress until it is ready."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from ...core.errors import FatalError, printable
from ...core.requests import Json
from .config_access import for_a_private_server

# These describe the user's own listeners, which a child must not take.
_NOT_INHERITED = (
    "GRPC",
    "HTTP",
    "HOST",
    "ADMIN",
    "API_KEY",
    "SSL_",
    "ENABLE_SSL",
    "MODELS",
    "DRAIN_DELAY",
)


class Child:
    def __init__(self, args: Sequence[str], show: Callable[[Json], None]) -> None:
        """`show` gets each line that the child logs, from another thread."""
        self._args, self._show = args, show
        self.start()

    def start(self) -> None:
        """Again, after the child has ended. It ends with the thread that calls this."""
        self.ready = False
        self.is_ready_or_ended = threading.Event()
        self._failure: list[str] = []
        hidden = ("VLLM_API_KEY", *(f"TOKENSIDE_{name}" for name in _NOT_INHERITED))
        command = [sys.executable, "-P", "-m", "tokenside.cli.as_child", str(os.getpid())]
        self.process = subprocess.Popen(
            [*command, *self._args, "--log-format", "json", "--log-level", "info"],
            env={key: value for key, value in os.environ.items() if not key.startswith(hidden)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def failure(self) -> FatalError:
        """Why it ended."""
        status = self.process.wait()
        self._reader.join(2)
        text = "\n".join(self._failure).rpartition("tokenside: ")[2]
        return FatalError(text or f"a server ended with status {status}")

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def _read(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            try:
                message = (record := json.loads(line))["message"]
            except (ValueError, KeyError, TypeError):
                self._failure = [*self._failure[-8:], line.strip()]
                continue
            self._show(record)
            if message.startswith("Ready after"):
                self.ready = True
                self.is_ready_or_ended.set()
        self.is_ready_or_ended.set()


@contextmanager
def private_sidecar(model: str, flags: Sequence[str] = ()) -> Iterator[str]:
    """Gives the address of a one-worker sidecar on a Unix socket."""
    from rich.text import Text

    from ..console import Output

    console = Output(stderr=True)
    status = console.status("Starting")

    def show(record: Json) -> None:
        message = printable(record["message"])
        if message.startswith(("Listening", "Fast path", "Stopping")):
            return
        if console.is_terminal:
            status.update(Text(message))
        else:
            console.print(Text(message))

    with TemporaryDirectory(prefix="tokenside-") as folder:
        address = f"unix:{folder}/render.sock"
        listeners = ["--grpc", address, "--http", "off", "--workers", "1"]
        child = Child(["serve", model, *listeners, *for_a_private_server(flags, folder)], show)
        try:
            with status:
                child.is_ready_or_ended.wait()
            if not child.ready:
                raise child.failure()
            yield address
        finally:
            child.stop()
