"""The parent process: loads the models once, and forks workers that share its memory.

It never renders. A render starts threads, and a child forked after that may hang on their locks.
"""

import ctypes
import gc
import logging
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import NoReturn, TextIO

from ...core.logs import configure_logs, log_to
from ..ipc import control
from .loaded_models import LoadedModels

log = logging.getLogger("tokenside.sidecar.parent")
_PR_SET_PDEATHSIG = 1


class Parent:
    def __init__(self, front: socket.socket, log_stream: TextIO) -> None:
        self._front, self._log_stream = front, log_stream
        self._children: set[int] = set()

    def run(self) -> None:
        order = control.receive_order(self._front)[0]
        assert isinstance(order, control.Load)
        configure_logs(order.settings.logs)
        log_to(self._log_stream)
        gc.disable()  # Collections find nothing while loading, and took a fifth of the time.
        self._models = LoadedModels(order.settings, self)
        outcome = self._models.start(order.files)
        self._front.send(control.encode(outcome))
        while not outcome.failures:
            self._obey_until(None)

    def obey_waiting_orders(self) -> None:
        while select.select([self._front], [], [], 0)[0]:
            self._obey_until(None)

    def in_child(self, job: Callable[[], bytes]) -> bytes:
        reader, writer = socket.socketpair()
        with reader:
            with writer:
                self._children.add(self._fork(lambda: writer.sendall(job())))
            while not self._obey_until(reader):
                pass
            return reader.makefile("rb").read()

    def _obey_until(self, other: socket.socket | None) -> bool:
        """Follows the front's next order, if one comes soon. Gives whether `other` can be read."""
        self._children -= {pid for pid in self._children if os.waitpid(pid, os.WNOHANG)[0]}
        ready = select.select([self._front, *filter(None, [other])], [], [], 1)[0]
        if self._front in ready:
            self._obey(*control.receive_order(self._front))
        return other in ready

    def _obey(self, order: control.Order | None, fds: list[int]) -> None:
        from ..worker.main import work

        match order:
            case None:
                self._end()
            case control.Fork():
                with socket.socket(fileno=fds[0]) as channel:
                    worker = partial(work, self._models.catalog, channel, fds[1])
                    self._children.add(self._fork(worker))
                os.close(fds[1])
            case control.Kill(pid) if pid in self._children:
                os.kill(pid, signal.SIGKILL)
            case control.Change(files):
                self._front.send(control.encode(self._models.change(files)))

    def _end(self) -> NoReturn:
        for pid in self._children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        os._exit(0)

    def _fork(self, job: Callable[[], None]) -> int:
        if pid := os.fork():
            return pid
        self._front.close()
        gc.enable()
        _run_and_exit(job)


def _run_and_exit(job: Callable[[], None]) -> NoReturn:
    """Runs a process's whole life. It dies with the one that started it, even if it is stuck."""
    status = 1
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        job()
        status = 0
    except BaseException:
        log.exception("Process %d failed", os.getpid())
    finally:
        os._exit(status)  # Python's own exit would spend seconds freeing vLLM.


def main(front_fd: int, log_fd: int) -> NoReturn:
    # The front decides when to stop: a signal to all processes must not cut its draining short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _run_and_exit(Parent(socket.socket(fileno=front_fd), os.fdopen(log_fd, "w")).run)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
