"""Reads saved requests: one JSON object, an array of them, or JSON Lines, in any Unicode form."""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import FatalError
from ..core.requests import Api, Json

# Joined files keep their byte order marks, and old Windows tools end a file with Ctrl-Z.
_BETWEEN = re.compile(r"[\s\ufeff\x1a]*")


@dataclass(frozen=True, slots=True)
class Saved:
    where: str
    body: Json

    @property
    def api(self) -> Api:
        return "completion" if "prompt" in self.body and "messages" not in self.body else "chat"


def read_saved(name: str) -> list[Saved]:
    """`name` is a path, or "-" for standard input."""
    label = "standard input" if name == "-" else name
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise FatalError(f"cannot read {label}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FatalError(f"{label}, line {line}: not UTF-8 or UTF-16. Save it as UTF-8") from None
    if not (requests := list(_requests(text.replace("\r\n", "\n").replace("\r", "\n"), label))):
        raise FatalError(f"{label} holds no request")
    return requests


def _requests(text: str, label: str) -> Iterator[Saved]:
    position, line, counted = 0, 1, 0
    while (position := _skip(text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = json.JSONDecoder().raw_decode(text, position)
        except json.JSONDecodeError as error:
            where = f"{label}, line {error.lineno}, column {error.colno}"
            raise FatalError(f"{where}: not valid JSON: {error.msg}") from None
        except (RecursionError, ValueError) as error:
            raise FatalError(f"{label}, line {line}: cannot be read: {error}") from None
        for index, body in enumerate(value if isinstance(value, list) else [value], 1):
            where = f"{label}, line {line}" + (f", item {index}" if body is not value else "")
            if isinstance(body, dict) and "url" in body and "body" in body:
                body = body["body"]  # A line of an OpenAI batch file.
            if not isinstance(body, dict) or not body.keys() & {"messages", "prompt"}:
                raise FatalError(f'{where}: a request is an object with "messages" or "prompt"')
            yield Saved(where, body)


def _skip(text: str, position: int) -> int:
    match = _BETWEEN.match(text, position)
    assert match
    return match.end()
