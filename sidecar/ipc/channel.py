"""Carries frames between the front and a worker, over a pair of sockets."""

import asyncio
import socket
import struct
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import msgspec

from .frames import ToFront, ToWorker

_SIZES = struct.Struct("<II")
"""A frame begins with the sizes of its head and its body."""
_BUFFER_BYTES = 4 << 20
_encode = msgspec.msgpack.Encoder().encode
Incoming = TypeVar("Incoming")


class Channel(asyncio.BufferedProtocol, Generic[Incoming]):
    """One end of the pair. It reads into one buffer, since new memory for each frame is slow."""

    def __init__(
        self, heads: Any, received: Callable[[Incoming, bytes], None], lost: Callable[[], None]
    ) -> None:
        """`heads` is the union of the types of head that may arrive."""
        self._decode = msgspec.msgpack.Decoder(heads).decode
        self._received, self._lost = received, lost
        self._buffer = self._usual_buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._filled = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        connection = transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost()
        del self._received, self._lost  # They would keep the channel's owner in memory.

    def send(self, head: ToWorker | ToFront, body: bytes = b"") -> None:
        if not self.transport.is_closing():
            data = _encode(head)
            self.transport.writelines((_SIZES.pack(len(data), len(body)) + data, body))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._filled += nbytes
        buffer, start, needed = self._buffer, 0, 0
        while self._filled - start >= _SIZES.size:
            head_size, body_size = _SIZES.unpack_from(buffer, start)
            body = start + _SIZES.size + head_size
            if (end := body + body_size) > self._filled:
                needed = end - start
                break
            head, start = self._decode(buffer[start + _SIZES.size : body]), end
            self._received(head, bytes(buffer[body:end]))
        if start or needed > len(buffer):  # Moves the unfinished frame to a buffer's beginning.
            large = needed > _BUFFER_BYTES
            self._buffer = memoryview(bytearray(needed)) if large else self._usual_buffer
            self._buffer[: self._filled - start] = buffer[start : self._filled]
            self._filled -= start
