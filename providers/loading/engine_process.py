"""Ties the processes that vLLM starts for an engine to the generation service."""

import logging
import os
import select
import signal
import threading
from functools import cache

from ...core.output import RECORD_MARK, ForwardingHandler

_SERVICE = "TOKENSIDE_ENGINE_OF"


def adopt_engine_processes() -> None:
    """Call in the service, while it captures its output."""
    os.environ[_SERVICE] = f"{os.getpid()}:{RECORD_MARK}"


@cache
def join_service() -> None:
    """In an engine's process: logs through the service, and dies with it."""
    pid, _, mark = os.environ.get(_SERVICE, "").partition(":")
    if mark and pid != str(os.getpid()):
        logging.basicConfig(handlers=[ForwardingHandler(mark)], force=True)
        logging.getLogger("vllm").setLevel(logging.INFO)
        threading.Thread(target=_die_with_the_reader, args=(os.dup(2),), daemon=True).start()


def _die_with_the_reader(pipe: int) -> None:
    """The kernel's own signal would come when the thread that started this process ends."""
    poller = select.poll()
    poller.register(pipe, select.POLLERR)
    poller.poll()
    os.kill(os.getpid(), signal.SIGKILL)
