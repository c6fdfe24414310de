"""What the front and a worker say to each other: a small typed head, and a body of raw bytes."""

import asyncio
import mmap
import os
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, Generic, TypeVar, cast

import msgspec

from ..core.errors import Reason, RequestError
from ..core.memory_file import memory_file
from ..core.requests import Adapter, DecodingRoute
from ..core.results import FilePlace, Report


class Kind(IntEnum):
    """What a job's body holds, and so what its reply's will."""

    GRPC_CHAT = 1
    GRPC_COMPLETION = 2
    GRPC_TOKENIZE = 3
    GRPC_DETOKENIZE = 4
    HTTP_CHAT = 5
    HTTP_COMPLETION = 6
    GRPC_MESSAGES = 7
    GRPC_RESPONSES = 8
    GRPC_BATCH = 9
    HTTP_MESSAGES = 10
    HTTP_RESPONSES = 11
    AUDIT = 12
    """Of the answer that the worker has kept. It has no body, and neither has its reply."""
    HTTP_TOKENIZE = 13
    HTTP_COUNT_TOKENS = 14
    HTTP_DETOKENIZE = 15
    HTTP_DERENDER_CHAT = 16
    HTTP_DERENDER_COMPLETION = 17
    HTTP_TOKENIZER_INFO = 18


DECODING_ROUTES: dict[Kind, DecodingRoute] = {
    Kind.HTTP_DETOKENIZE: "detokenize",
    Kind.HTTP_DERENDER_CHAT: "derender_chat",
    Kind.HTTP_DERENDER_COMPLETION: "derender_completion",
    Kind.HTTP_TOKENIZER_INFO: "tokenizer_info",
}


class Allowance(IntEnum):
    """Whether a job may do heavy work. One that needs to and may not comes back to the front."""

    NONE = 0
    UNTIL_IT_WAITS = 1
    """Once it waits for a download, another job may get the allowance."""
    FULL = 2


class _Head(msgspec.Struct, array_like=True, tag=True, gc=False):
    id: int


class Work(_Head):
    kind: Kind
    call_id: str
    """For the log."""
    id_is_given: bool = False
    """Whether the caller chose `call_id`, which then goes into the reply too."""
    switched_off: dict[str, dict[str, str]] = {}
    """By model, the fast paths that have failed an audit."""
    keep_for_audit: bool = False
    audit_of: int | None = None
    """In an audit, the `id` of the job whose answer was kept."""
    may_share: bool = False
    """Whether this job and its reply have the shared memory to themselves."""
    allowance: Allowance = Allowance.FULL
    downloads: dict[str, bytes] = {}
    """From an earlier attempt, by URL."""
    gaps: list[FilePlace] = []
    """Images that the worker holds, and that were not written to the shared memory."""


class Cancel(_Head):
    pass


class Follow(_Head):
    adapters: dict[str, list[Adapter]]
    """By model, those that the engines list."""


class Warm(_Head):
    """A worker's first frame. Its `id` is its process ID."""


class Waiting(_Head):
    """A job began, or ceased, to wait for a download."""

    waiting: bool


class Downloaded(_Head):
    size: int
    """Of all that the job's current request has fetched."""


class Heavy(_Head):
    """The job needs an allowance that it lacks, and has ended."""

    downloads: dict[str, bytes]


class SendWhole(_Head):
    """The worker cannot fill the job's gaps, and has not begun it."""


class Failure(msgspec.Struct, array_like=True, gc=False):
    message: str
    field: str | None
    reason: Reason
    status: int
    kind: str | None

    @classmethod
    def of(cls, error: RequestError) -> "Failure":
        return cls(error.message, error.field, error.reason, error.status, error.kind)

    def error(self) -> RequestError:
        return RequestError(
            self.message, self.field, self.reason, status=self.status, kind=self.kind
        )


class Done(_Head):
    report: Report
    failure: Failure | None = None
    was_heavy: bool = False
    audit_result: str = ""
    paths_at_fault: tuple[str, ...] = ()
    """The fast paths that failed an audit."""


ToWorker = Work | Cancel | Follow
ToFront = Warm | Waiting | Downloaded | Heavy | SendWhole | Done

_SIZES = struct.Struct("<II?")
"""Of a frame's head and body, and whether the body is in the shared memory."""
SHARED_BYTES = 16 << 20
_SMALLEST_SHARED_BYTES = 16 << 10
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

    def send(
        self, head: ToWorker | ToFront, body: Sequence[bytes] = (), may_share: bool = False
    ) -> None:
        """`body` is in pieces. `may_share` says that the shared memory holds nothing unread."""
        if self.transport.is_closing():
            return
        data, size = _encode(head), sum(map(len, body))
        if may_share and _SMALLEST_SHARED_BYTES <= size <= SHARED_BYTES:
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
