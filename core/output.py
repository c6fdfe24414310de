"""Brings what libraries and child processes write by themselves under the log's rules."""

import json
import logging
import os
import secrets
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from time import monotonic
from typing import BinaryIO, TextIO

from .errors import shorten
from .logs import engine_fault, log_to

log = logging.getLogger(__name__)

RECORD_MARK = secrets.token_hex(16)
"""Begins a line that is a child's log record. No client can know it, and so forge one."""
_LONGEST_LINE_BYTES = 1 << 18
_SHOWN_BYTES = 4000
_NOTICE_EVERY_SECONDS = 60
_has_requests = threading.Event()


def expect_requests(expected: bool = True) -> None:
    """While requests may come, any such output may quote one, and only the debug level shows it."""
    if expected:
        _has_requests.set()
    else:
        _has_requests.clear()


@contextmanager
def capturing_output() -> Iterator[TextIO]:
    """Call after `configure_logs`. Gives the real standard output."""
    real_out, real_err = (open(os.dup(number), "w") for number in (1, 2))  # noqa: SIM115
    read_end, write_end = os.pipe()
    reader = threading.Thread(target=_log_lines, args=(open(read_end, "rb"),), daemon=True)  # noqa: SIM115
    reader.start()
    log_to(real_err)
    _redirect(write_end, write_end)
    os.close(write_end)
    try:
        yield real_out
    finally:
        _redirect(real_out.fileno(), real_err.fileno())
        reader.join(1)  # A failed start's last lines give its cause.


class ForwardingHandler(logging.Handler):
    """For the log of a child whose output is captured."""

    def __init__(self, mark: str) -> None:
        super().__init__()
        self._mark = mark

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        trace = "".join(traceback.format_exception(error)).rstrip() if error else ""
        message = shorten(record.getMessage(), _SHOWN_BYTES)
        line = json.dumps([record.levelno, message, trace[-50_000:], engine_fault(record)])
        os.write(2, f"\n{self._mark}{line}\n".encode())


def _redirect(out: int, err: int) -> None:
    for stream, target in ((sys.stdout, out), (sys.stderr, err)):
        stream.flush()
        os.dup2(target, stream.fileno())


def _log_lines(pipe: BinaryIO) -> None:
    noticed_at = -inf
    while data := pipe.readline(_LONGEST_LINE_BYTES):
        line = data.decode(errors="replace").rstrip()
        may_show = log.isEnabledFor(logging.DEBUG) or not _has_requests.is_set()
        if line.startswith(RECORD_MARK):
            _log_record(line.removeprefix(RECORD_MARK), may_show)
        elif line and may_show:
            log.warning("A library wrote: %s", shorten(line, _SHOWN_BYTES))
        elif line and monotonic() > noticed_at + _NOTICE_EVERY_SECONDS:
            noticed_at = monotonic()
            log.warning("A library wrote text that may quote a request; --log-level debug shows it")


def _log_record(text: str, may_show: bool) -> None:
    try:
        level, message, trace, fault = json.loads(text)
    except ValueError:  # Another process wrote into the middle of it.
        return
    if may_show:
        log.log(level, "Engine: %s", message, extra={"traceback": trace})
    elif fault:
        log.error("The engine failed", extra={"traceback": fault})
