"""Media files that all workers can find, in memory that they share.

The memory is a ring of records, of which the oldest give way. Each worker indexes the records that
the others have added since it last looked. A worker may be killed at any point: the kernel frees
its lock, and a record counts only once the ring's end has been moved past it.
"""

import fcntl
import hashlib
import os
import struct
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...core.memory_file import memory_file

_BOUNDS = struct.Struct("<QQ")
"""Where the oldest record begins and the newest ends, in bytes written since the start."""
_RECORD_HEAD = struct.Struct("<16sQ16sII?")
_SMALLEST_RECORD_BYTES = 8192  # So that a worker's index stays a small part of the budget.
Size = tuple[int, int]


class FileFacts(NamedTuple):
    digest: bytes
    """16 bytes."""
    size: Size
    """Of an image's picture."""
    was_decoded: bool
    """If not, the file may be damaged."""


_OF_NO_FILE = FileFacts(bytes(16), (0, 0), False)


class _Record(NamedTuple):
    """One of no bytes says that its name has been removed."""

    position: int
    file_bytes: int
    facts: FileFacts

    @property
    def end(self) -> int:
        return self.position + _record_bytes(self.file_bytes)


class SharedFiles:
    def __init__(self, capacity_bytes: int) -> None:
        """Serves the processes that are forked after this."""
        self._capacity = capacity_bytes
        self._descriptor = memory_file("tokenside-media")
        weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, _BOUNDS.size + capacity_bytes)
        self._oldest_first = OrderedDict[bytes, _Record]()
        self._start = self._end = 0

    def facts(self, names: list[str]) -> list[FileFacts | None]:
        """A file that is asked about is kept longer."""
        with self._locked():
            found = [(key, self._oldest_first.get(key)) for key in map(_key, names)]
            aging = {
                key: (self._file_of(record), record.facts)
                for key, record in found
                if record and self._end - record.position > self._capacity * 3 // 4
            }
            for key, (file, facts) in aging.items():
                self._append(key, file, facts)
        return [record.facts if record else None for _, record in found]

    def file(self, name: str, facts: FileFacts) -> bytes | None:
        """None unless the name still stands for the file with those facts."""
        with self._locked():
            record = self._oldest_first.get(_key(name))
            return self._file_of(record) if record and record.facts.digest == facts.digest else None

    def add(self, name: str, file: bytes, facts: FileFacts) -> None:
        """Does nothing if the name is taken, or the file is larger than the whole ring."""
        with self._locked():
            if _key(name) not in self._oldest_first and _record_bytes(len(file)) <= self._capacity:
                self._append(_key(name), file, facts)

    def remove(self, name: str) -> None:
        with self._locked():
            if _key(name) in self._oldest_first:
                self._append(_key(name), b"", _OF_NO_FILE)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            self._catch_up()
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _catch_up(self) -> None:
        self._start, end = _BOUNDS.unpack(os.pread(self._descriptor, _BOUNDS.size, 0))
        self._end, records = max(self._end, self._start), self._oldest_first
        while self._end < end:
            key, record = self._record_at(self._end)
            records.pop(key, None)
            if record.file_bytes:
                records[key] = record
            self._end = record.end
        while records and next(iter(records.values())).position < self._start:
            records.popitem(last=False)

    def _append(self, key: bytes, file: bytes, facts: FileFacts) -> None:
        start, new_end = self._start, self._end + _record_bytes(len(file))
        while new_end - start > self._capacity:
            start = self._record_at(start)[1].end
        os.pwrite(self._descriptor, _BOUNDS.pack(start, self._end), 0)
        head = _RECORD_HEAD.pack(key, len(file), facts.digest, *facts.size, facts.was_decoded)
        self._write(self._end, head)
        self._write(self._end + _RECORD_HEAD.size, file)
        os.pwrite(self._descriptor, _BOUNDS.pack(start, new_end), 0)
        self._catch_up()

    def _record_at(self, position: int) -> tuple[bytes, _Record]:
        head = self._read(position, _RECORD_HEAD.size)
        key, file_bytes, digest, width, height, was_decoded = _RECORD_HEAD.unpack(head)
        return key, _Record(position, file_bytes, FileFacts(digest, (width, height), was_decoded))

    def _file_of(self, record: _Record) -> bytes:
        return self._read(record.position + _RECORD_HEAD.size, record.file_bytes)

    def _read(self, position: int, count: int) -> bytes:
        first = os.pread(self._descriptor, count, _BOUNDS.size + position % self._capacity)
        return first + os.pread(self._descriptor, count - len(first), _BOUNDS.size)

    def _write(self, position: int, data: bytes) -> None:
        offset, view = position % self._capacity, memoryview(data)
        os.pwrite(self._descriptor, view[: self._capacity - offset], _BOUNDS.size + offset)
        os.pwrite(self._descriptor, view[self._capacity - offset :], _BOUNDS.size)


def _key(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()[:16]


def _record_bytes(file_bytes: int) -> int:
    return max(_RECORD_HEAD.size + file_bytes, _SMALLEST_RECORD_BYTES)
