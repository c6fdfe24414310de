"""The parent process: loads the model once, and forks workers that share its memory.

It never renders. A render starts threads, and a child forked after that may hang on their locks.
"""

import asyncio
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
from typing import TYPE_CHECKING, NoReturn, TextIO

import msgspec

from ..core.errors import FatalError, explain
from ..core.heap import release_freed_memory
from ..core.logs import configure_logs, log_to, silence_libraries
from ..core.settings import RenderSettings
from ..providers.loading.environment import prepare_for_rendering
from . import control

if TYPE_CHECKING:
    from ..providers.render.model import Model

log = logging.getLogger("tokenside.sidecar.parent")
_PR_SET_PDEATHSIG = 1


class Parent:
    def __init__(self, front: socket.socket, log_stream: TextIO) -> None:
        self._front, self._log_stream = front, log_stream
        self._step = ""
        self._children: set[int] = set()

    def run(self) -> None:
        order = control.decode_order(self._front.recv(control.MAX_BYTES))
        configure_logs(order.settings.logs)
        log_to(self._log_stream)
        try:
            model = self._load(order.settings)
        except (Exception, SystemExit) as error:
            log.debug("The start failed", exc_info=True)
            self._front.send(control.encode(control.Failed(self._step, explain(error))))
            return
        self._front.send(control.encode(control.Loaded(model.info)))
        self._obey(model)

    def _begin(self, step: str) -> None:
        self._step = step
        log.info("%s", step[0].upper() + step[1:])

    def _load(self, settings: RenderSettings) -> "Model":
        gc.disable()  # Collections find nothing while loading, and took a fifth of the time.
        self._begin("importing vLLM")
        prepare_for_rendering(settings.limits.max_image_pixels)
        from ..providers.render.model import Model
        from . import worker  # noqa: F401  (loaded here so that workers share it)

        model = Model(settings, self._begin)
        silence_libraries(settings.logs)
        release_freed_memory()
        gc.freeze()  # A collection in a worker would write to, and so copy, every shared page.
        if settings.fast_paths:
            self._begin("checking the fast paths against vLLM")
            model.info.paths_off = self._check(model)
        self._begin("warming up the workers")
        return model

    def _check(self, model: "Model") -> dict[str, str]:
        from ..providers.render.start_up import check_fast_paths
        from .typed_samples import typed_checks

        def check() -> None:
            off = asyncio.run(check_fast_paths(model, typed_checks(model.settings.limits)))
            writer.sendall(control.encode(off))

        reader, writer = socket.socketpair()
        with reader:
            with writer:
                pid = self._fork(check)
            verdict = reader.makefile("rb").read()
        os.waitpid(pid, 0)
        if not verdict:
            raise FatalError("the check died. Give it more memory, or use --no-fast-paths")
        return msgspec.msgpack.decode(verdict, type=dict[str, str])

    def _obey(self, model: "Model") -> None:
        from .worker import work

        while True:
            self._children -= {pid for pid in self._children if os.waitpid(pid, os.WNOHANG)[0]}
            if not select.select([self._front], [], [], 1)[0]:
                continue
            data, fds, _, _ = socket.recv_fds(self._front, 1024, 2)
            if not data:
                break
            match control.decode_order(data):
                case control.Fork():
                    with socket.socket(fileno=fds[0]) as channel:
                        self._children.add(self._fork(partial(work, model, channel, fds[1])))
                    os.close(fds[1])
                case control.Kill(pid) if pid in self._children:
                    os.kill(pid, signal.SIGKILL)
        for pid in self._children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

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


if __name__ == "__main__":
    # The front decides when to stop: a signal to all processes must not cut its draining short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    front_fd, log_fd = map(int, sys.argv[1:])
    _run_and_exit(Parent(socket.socket(fileno=front_fd), os.fdopen(log_fd, "w")).run)
