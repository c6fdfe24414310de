"""Carries frames between the front and a worker, over a socket and memory that they share."""

import asyncio
import mmap
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, cast

import msgspec

from ...core.memory_file import memory_file
from .frames import ToFront, ToWorker, Work

_SIZES = struct.Struct("<II?")
"""Of a frame's head and body, and whether the body is in the shared memory."""
SHARED_BYTES = 16 << 20
SMALLEST_SHARED_BYTES = 16 << 10
_BUFFER_BYTES = 4 << 20
_encode = msgspec.msgpack.Encoder().encode
Incoming = TypeVar("Incoming")


def shared_memory() -> int:
    """A descriptor for a new `Channel`."""
    descriptor = memory_file("tokenside")
    os.ftruncate(descriptor, SHARED_BYTES)
    return descriptor


class Channel(asyncio.BufferedProtocol, Generic[Incoming]):
    """One end of a socket pair. Frames are read in place into one buffer that is used again.

    Both ends also map one piece of memory, through which a large body costs half as much.
    """

    def __init__(
        self,
        heads: Any,
        shared_fd: int,
        received: Callable[[Incoming, memoryview], None],
        lost: Callable[[], None],
    ) -> None:
        """`received` must copy what it needs of a body: the next one takes its place."""
        self._shared = memoryview(mmap.mmap(shared_fd, SHARED_BYTES))
        os.close(shared_fd)
        self._decode = msgspec.msgpack.Decoder(heads).decode
        self._received, self._lost = received, lost
        self._buffer = self._usual_buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._filled = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost()
        del self._received, self._lost  # Or the channel's owner, and its memory, would stay.

    def send(
        self, head: ToWorker | ToFront, body: Sequence[bytes] = (), may_share: bool = False
    ) -> None:
        """`body` is in pieces. `may_share` says that the shared memory holds nothing unread."""
        if self.transport.is_closing():
            return
        data, size = _encode(head), sum(map(len, body))
        if may_share and SMALLEST_SHARED_BYTES <= size <= SHARED_BYTES:
            end = 0
            for piece in body:
                self._shared[end : (end := end + len(piece))] = piece
            self.transport.write(_SIZES.pack(len(data), size, True) + data)
        else:
            self.transport.writelines((_SIZES.pack(len(data), size, False) + data, b"".join(body)))

    def send_with_gaps(self, work: Work, body: bytes) -> None:
        """The body must fit into the shared memory, which must hold nothing unread."""
        if self.transport.is_closing():
            return
        at, view = 0, memoryview(body)
        for start, size, _ in work.gaps:
            self._shared[at:start], at = view[at:start], start + size
        self._shared[at : len(body)] = view[at:]
        data = _encode(work)
        self.transport.write(_SIZES.pack(len(data), len(body), True) + data)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._filled += nbytes
        buffer, start, needed = self._buffer, 0, 0
        while self._filled - start >= _SIZES.size:
            head_size, body_size, is_shared = _SIZES.unpack_from(buffer, start)
            body = start + _SIZES.size + head_size
            end = body if is_shared else body + body_size
            if end > self._filled:
                needed = end - start
                break
            head = self._decode(buffer[start + _SIZES.size : body])
            start = end
            self._received(head, self._shared[:body_size] if is_shared else buffer[body:end])
        if start or needed > len(buffer):
            large = needed > _BUFFER_BYTES
            self._buffer = memoryview(bytearray(needed)) if large else self._usual_buffer
            self._buffer[: self._filled - start] = buffer[start : self._filled]
            self._filled -= start
