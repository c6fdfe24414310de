"""Log lines, as text or JSON, on standard error."""

import json
import logging
from datetime import UTC, datetime
from typing import TextIO, cast

from .errors import printable
from .faults import without_messages
from .settings import LogSettings

_ENGINE_LOGGERS = ("vllm.v1.engine", "vllm.v1.executor")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {key}={value}" for key, value in vars(record).get("fields", {}).items())
        time = self.formatTime(record, "%H:%M:%S")
        line = f"{time} {record.levelname:<7} {printable(record.message + fields)}"
        trace = vars(record).get("traceback")
        return f"{line}\n{_indented(trace)}" if trace else line

    def formatException(self, ei: "logging._SysExcInfoType") -> str:
        return _indented(super().formatException(ei))


def _indented(trace: str) -> str:
    return "\n".join(f"    {printable(line)}" for line in trace.split("\n"))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **vars(record).get("fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        elif trace := vars(record).get("traceback"):
            line["exception"] = trace
        return json.dumps(line)


def configure_logs(settings: LogSettings) -> None:
    """Pass `extra={"fields": {...}}` to a logger to add named values to a line.

    A `"traceback"` there is printed as an exception's would be.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if settings.log_format == "json" else _Text())
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    others = logging.INFO if level == logging.DEBUG else max(level, logging.WARNING)
    logging.basicConfig(handlers=[handler], level=others, force=True)
    logging.getLogger("tokenside").setLevel(level)
    if level > logging.DEBUG:
        logging.getLogger("aiohttp").setLevel(logging.CRITICAL)  # It quotes malformed requests.
    logging.captureWarnings(True)


def log_to(stream: TextIO) -> None:
    _handler().setStream(stream)


def log_descriptor() -> int:
    return _handler().stream.fileno()


def engine_fault(record: logging.LogRecord) -> str:
    """If the record tells why an engine died, its traceback, which then quotes no prompt."""
    error = record.exc_info[1] if record.exc_info else None
    is_fatal = record.levelno >= logging.ERROR and record.name.startswith(_ENGINE_LOGGERS)
    return without_messages(error).rstrip() if error and is_fatal else ""


def silence_libraries(settings: LogSettings) -> None:
    """Call before the first request: vLLM's warnings about a request quote its text."""
    if settings.log_level != "debug":
        for handler in logging.getLogger().handlers:
            handler.addFilter(_is_safe_to_show)
        logging.getLogger("transformers").setLevel(logging.CRITICAL)


def _is_safe_to_show(record: logging.LogRecord) -> bool:
    if fault := engine_fault(record):
        vars(record).update(msg="The engine failed", args=(), exc_info=None, traceback=fault)
    return bool(fault) or record.name.partition(".")[0] == "tokenside"


def _handler() -> "logging.StreamHandler[TextIO]":
    return cast("logging.StreamHandler[TextIO]", logging.getLogger().handlers[0])
