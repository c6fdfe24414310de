"""The front's handle on the parent process."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from ..core.errors import FatalError, failed_start
from ..core.logs import log_descriptor
from ..core.results import ModelInfo
from ..core.settings import RenderSettings
from . import control


class ParentLink:
    def __init__(self, settings: RenderSettings) -> None:
        self._model = settings.vllm_args[0]
        self._loaded = False
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            descriptors = theirs.fileno(), log_descriptor()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tokenside.sidecar.parent", *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the front alone.
            )
        self._socket.send(control.encode(control.Load(settings)))
        self._socket.setblocking(False)

    async def loaded(self) -> ModelInfo:
        outcome = control.decode_outcome(await self._receive())
        if isinstance(outcome, control.Failed):
            raise failed_start(self._model, outcome.step, outcome.why)
        self._loaded = True
        return outcome.info

    async def watch(self) -> None:
        await self._receive()

    def fork(self, shared_fd: int) -> socket.socket:
        """The front's end of a new worker's socket. It reads as closed if the parent is gone."""
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError):
            socket.send_fds(
                self._socket, [control.encode(control.Fork())], [theirs.fileno(), shared_fd]
            )
        return ours

    def kill(self, pid: int) -> None:
        """Through the parent, which alone knows that the ID is still its child's."""
        with suppress(OSError):
            self._socket.send(control.encode(control.Kill(pid)))

    async def stop(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # On which the parent ends its workers.
        try:
            await asyncio.to_thread(self._process.wait, 5 if self._loaded else 0)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    async def _receive(self) -> bytes:
        with suppress(ConnectionError):
            if data := await asyncio.get_running_loop().sock_recv(self._socket, control.MAX_BYTES):
                return data
        status = await asyncio.to_thread(self._process.wait)
        hint = " Did it run out of memory?" if status == -signal.SIGKILL else ""
        raise FatalError(f"the process that holds {self._model} ended with status {status}.{hint}")
