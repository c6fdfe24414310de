"""Streams the JSON objects of a file: lines, an array, or one after another, in any layout."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ....core.requests import Json

# Joined files keep their byte order marks, and old Windows tools end a file with Ctrl-Z.
_NOT_BETWEEN = re.compile(r"[^\s\[\],\ufeff\x1a]")
_OBJECT_START = re.compile(r'\{(?=\s*("|$))', re.MULTILINE)
_GZIP = b"\x1f\x8b"
_decode = json.JSONDecoder().raw_decode


@dataclass(frozen=True, slots=True)
class Found:
    line: int
    item: int
    """Counts from 1 among those that start on that line."""
    value: Json | str
    """An object, or what is wrong with the text in its place."""
    text: str = ""


def json_objects(file: io.BufferedReader, is_record: Callable[[Json], bool]) -> Iterator[Found]:
    """After a fault it goes on at the next record. `is_record` tells one from an object's part."""
    cursor, line, item = _Cursor(file), 0, 0
    while cursor.find(_NOT_BETWEEN):
        line, item = cursor.line, item + 1 if cursor.line == line else 1
        try:
            value, text = cursor.value()
        except (RecursionError, ValueError) as error:
            yield Found(line, item, _pass_fault(cursor, error, is_record))
            continue
        if isinstance(value, dict):
            cursor.advance(len(text))
            fault = None if _is_unicode(text) else "not UTF-8 or UTF-16. Save it as UTF-8"
            yield Found(line, item, fault or value, text)
        else:
            yield Found(line, item, "a request is a JSON object" + _skip(cursor, is_record))
    if cursor.damage:
        yield Found(cursor.line, 1, f"the file is cut or damaged here: {cursor.damage}")


class _Cursor:
    """A place in a file, of which it holds a few whole lines."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._lines, self._text, self._at = self._lines_of(file), "", 0
        self.line = self.last_line_with_text = 1
        self.damage = ""

    def find(self, pattern: re.Pattern[str]) -> bool:
        while not (match := pattern.search(self._text, self._at)):
            self.advance(len(self._text) - self._at)
            if not self._read_more():
                return False
        self.advance(match.start() - self._at)
        return True

    def value(self) -> tuple[Any, str]:
        """The one that starts here, and its text."""
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if error.pos < len(self._text) or not self._read_more():
                    error.lineno = self.line + self._text.count("\n", self._at, error.pos)
                    raise
            else:
                return value, self._text[self._at : end]

    def advance(self, characters: int) -> None:
        passed = self._text[self._at : self._at + characters]
        if text := passed.rstrip("[], \t\n"):
            self.last_line_with_text = self.line + text.count("\n")
        self.line += passed.count("\n")
        self._at += characters

    def line_so_far(self) -> str:
        return self._text[self._text.rfind("\n", 0, self._at) + 1 : self._at]

    def _read_more(self) -> bool:
        """It doubles the text, so that a long value is not parsed again for each of its lines."""
        kept, new, size = self.line_so_far(), [], len(self._text) - self._at
        for line in self._lines:
            new.append(line)
            if (size := size - len(line)) <= 0:
                break
        if new:
            self._text, self._at = "".join([kept, self._text[self._at :], *new]), len(kept)
        return bool(new)

    def _lines_of(self, file: io.BufferedReader) -> Iterator[str]:
        try:
            data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            encoding = json.detect_encoding(data.peek(4)[:4])
            yield from io.TextIOWrapper(data, encoding, "surrogateescape")
        except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeError) as error:
            self.damage = str(error)


def _pass_fault(cursor: _Cursor, error: Exception, is_record: Callable[[Json], bool]) -> str:
    """Moves on to the next record, and tells what was wrong."""
    line = cursor.line
    skipped = _skip(cursor, is_record)
    if not isinstance(error, json.JSONDecodeError):
        return f"cannot be read: {error}{skipped}"
    ran_into_the_next = error.lineno > cursor.last_line_with_text
    ends_there = not error.doc[error.pos :].partition("\n")[0] or "Unterminated" in error.msg
    if ran_into_the_next or ends_there:
        return f"cut short{skipped}"
    place = f"line {error.lineno}, " * (error.lineno > line) + f"column {error.colno}"
    return f"not valid JSON at {place}: {error.msg.removesuffix(' at')}{skipped}"


def _skip(cursor: _Cursor, is_record: Callable[[Json], bool]) -> str:
    """Moves to a whole record, or to a line that opens an object and is no further indented.

    Gives a remark, if that passes over more lines.
    """
    line, column = cursor.line, len(cursor.line_so_far())
    cursor.advance(1)
    while cursor.find(_OBJECT_START):
        before = cursor.line_so_far()
        if len(before) <= column and not _NOT_BETWEEN.search(before):
            break
        try:
            value, text = cursor.value()
        except (RecursionError, ValueError):
            value, text = {}, "{"
        if is_record(value) and not before.rstrip().endswith('":'):
            break
        cursor.advance(len(text))
    last = cursor.last_line_with_text
    return f". Lines {line} to {last} are skipped" if last > line else ""


def _is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
