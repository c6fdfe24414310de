"""The front's handle on the parent process."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from ...core.errors import FatalError
from ...core.logs import log_descriptor
from ...core.model_files import ModelFile
from ...core.settings import RenderSettings
from ..ipc import control


class ParentLink:
    def __init__(self, settings: RenderSettings, files: tuple[ModelFile, ...]) -> None:
        self._outcomes = asyncio.Queue[control.Loaded]()
        self._loaded = False
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            descriptors = theirs.fileno(), log_descriptor()
            command = [sys.executable, "-P", "-m", "tokenside.sidecar.parent.main"]
            self._process = subprocess.Popen(
                [*command, *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the front alone.
            )
        control.send_order(self._socket, control.Load(settings, files))
        self._socket.setblocking(False)

    async def outcome(self) -> control.Loaded:
        """Waits until the models have loaded, or failed to."""
        outcome = control.decode_outcome(await self._receive())
        self._loaded = not outcome.failures
        return outcome

    async def watch(self) -> None:
        while True:
            self._outcomes.put_nowait(control.decode_outcome(await self._receive()))

    async def change(self, files: tuple[ModelFile, ...] | None) -> control.Loaded:
        """Needs `watch` to be running. Workers that are forked afterwards have the new models."""
        with suppress(ConnectionError):  # `watch` reports that.
            control.send_order(self._socket, control.Change(files))
        return await self._outcomes.get()

    def fork(self, shared_fd: int) -> socket.socket:
        """The front's end of a new worker's socket. It reads as closed if the parent is gone."""
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError):
            control.send_order(self._socket, control.Fork(), theirs.fileno(), shared_fd)
        return ours

    def kill(self, pid: int) -> None:
        """Asks the parent to do it, since only it knows that the ID is still its child's."""
        with suppress(OSError):
            control.send_order(self._socket, control.Kill(pid))

    async def stop(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # The parent then ends its workers and exits.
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
        raise FatalError(f"the process that holds the model ended with status {status}.{hint}")
