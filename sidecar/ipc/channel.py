"""Carries frames between the front and a worker, over a pair of sockets.

A job's body may go through memory that the two share, which saves the kernel copying it twice.
"""

import asyncio
import mmap
import os
import struct
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import msgspec

from ...core.memory_file import memory_file
from .frames import Body, ToFront, ToWorker

_SIZES = struct.Struct("<II?")
"""A frame begins with the sizes of its head and its body, and whether the body is shared."""
_BUFFER_BYTES, _SHARED_BYTES = 4 << 20, 16 << 20
_encode = msgspec.msgpack.Encoder().encode
Incoming = TypeVar("Incoming")


def shared_memory() -> int:
    """A file descriptor to give to both ends of a new channel."""
    os.ftruncate(descriptor := memory_file("tokenside"), _SHARED_BYTES)
    return descriptor


class Channel(asyncio.BufferedProtocol, Generic[Incoming]):
    """One end of the pair. It reads into one buffer, since new memory for each frame is slow."""

    def __init__(
        self,
        heads: Any,
        shared_fd: int,
        received: Callable[[Incoming, Body], None],
        lost: Callable[[], None],
    ) -> None:
        """`heads` is the union of the types of head that may arrive. Closes `shared_fd`."""
        self._shared = memoryview(mmap.mmap(shared_fd, _SHARED_BYTES))
        os.close(shared_fd)
        self._decode = msgspec.msgpack.Decoder(heads).decode
        self._received, self._lost = received, lost
        self._buffer = self._usual_buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._filled = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost()
        del self._received, self._lost  # They would keep the channel's owner in memory.

    def send(self, head: ToWorker | ToFront, body: bytes = b"", may_share: bool = False) -> None:
        """`may_share` says that the other end no longer needs what is in the shared memory."""
        if self.transport.is_closing():
            return
        if is_shared := may_share and len(body) <= _SHARED_BYTES:
            self._shared[: len(body)] = body
        data = _encode(head)
        opening = _SIZES.pack(len(data), len(body), is_shared) + data
        self.transport.writelines([opening] if is_shared else [opening, body])

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._filled += nbytes
        buffer, start, needed = self._buffer, 0, 0
        while self._filled - start >= _SIZES.size:
            head_size, body_size, is_shared = _SIZES.unpack_from(buffer, start)
            body = start + _SIZES.size + head_size
            if (end := body if is_shared else body + body_size) > self._filled:
                needed = end - start
                break
            head, start = self._decode(buffer[start + _SIZES.size : body]), end
            self._received(head, self._shared[:body_size] if is_shared else bytes(buffer[body:end]))
        if start or needed > len(buffer):  # Moves the unfinished frame to a buffer's beginning.
            large = needed > _BUFFER_BYTES
            self._buffer = memoryview(bytearray(needed)) if large else self._usual_buffer
            self._buffer[: self._filled - start] = buffer[start : self._filled]
            self._filled -= start
