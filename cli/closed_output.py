"""Ends a command as soon as nobody reads its output, as under `| head`."""

import os
import select
import signal
import stat
import sys
import threading
from contextlib import suppress

STATUS = 128 + signal.SIGPIPE
_is_closed = threading.Event()


def end_when_closed(*descriptors: int) -> None:
    """A failed write is not enough: it may come late, or in a thread that cannot end the command.

    The command gets SIGTERM, on which a server drains, and any other stops its children.
    """
    signal.signal(signal.SIGTERM, _unwind)
    pipes = {}
    for descriptor in descriptors:
        with suppress(OSError):  # It was closed from the start.
            if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                pipes[os.dup(descriptor)] = descriptor
    if pipes:
        threading.Thread(target=_watch, args=(pipes,), daemon=True).start()


def discard(descriptor: int) -> None:
    """Or Python would complain again, about each write and while it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _watch(pipes: dict[int, int]) -> None:
    poll = select.poll()
    for pipe in pipes:
        poll.register(pipe, 0)  # A pipe with no reader reports an error, unasked.
    for pipe, _ in poll.poll():
        discard(pipes[pipe])
    _is_closed.set()
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _unwind(number: int, _frame: object) -> None:
    sys.exit(STATUS if _is_closed.is_set() else 128 + number)
