"""Reads and writes the messages of gRPC calls, within the budget and the time limit."""

import asyncio
from collections import Counter
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import grpc

from ..core.errors import RequestError
from .calls import Call, Calls
from .errors import grpc_status
from .hang_up import hang_up_soon
from .inflate import BodyLimit, inflate, looks_compressed
from .stalls import Patience, Transfer

Context = grpc.aio.ServicerContext[Any, Any]
T = TypeVar("T")


class GrpcMessages:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._stalls = calls, calls.stalls
        self._streams_by_connection = Counter[str]()

    async def read(
        self, call: Call, context: Context, limit: BodyLimit, patience: Patience = Patience.TIMEOUT
    ) -> bytes | None:
        """The next message, inflated. None if the client sends no more."""
        if (message := await self._receive(call, context, patience)) is None:
            return None
        limit.check(len(message))
        call.holding.resize(len(message))
        return await inflate(message, call.holding, limit) if looks_compressed(message) else message

    async def read_end(self, call: Call, context: Context) -> None:
        """For a call that stays open: gRPC would hold a second message for as long as it lasts."""
        if await self._receive(call, context, Patience.TIMEOUT) is not None:
            raise RequestError("The method takes one message, and the call has more.")

    async def write(self, context: Context, message: bytes) -> None:
        """Raises `RequestError` if the client has stopped reading."""
        writing = _in_a_task(context.write(message))
        try:
            await self._calls.unless_stalled(asyncio.shield(writing), Patience.TIMEOUT)
        except RequestError:
            self._hang_up_unless_it_leaves(writing, context.peer())
            raise

    def hold_until_read(self, call: Call, context: Context, reply: bytes) -> None:
        """gRPC sends a unary reply after its handler has returned, but in the same task."""
        call.holding.resize(2 * len(reply), is_reply=True)  # gRPC makes a copy.
        transfer = self._stalls.begin(
            lambda _why: hang_up_soon(context.peer()), len(reply), Patience.WHILE_THERE_IS_ROOM
        )

        def release(_task: object) -> None:
            self._stalls.end(transfer)
            call.holding.resize(0)

        task = asyncio.current_task()
        assert task
        task.add_done_callback(release)

    @contextmanager
    def streaming(self, context: Context) -> Iterator[None]:
        """Marks the call's connection as one that must not be closed for another call's sake."""
        self._streams_by_connection[peer := context.peer()] += 1
        try:
            yield
        finally:
            self._streams_by_connection[peer] -= 1
            if not self._streams_by_connection[peer]:
                del self._streams_by_connection[peer]

    async def _receive(self, call: Call, context: Context, patience: Patience) -> bytes | None:
        """grpcio never frees the message of a cancelled read, so a read goes on to its end."""
        reading = asyncio.shield(_in_a_task(context.read()))
        message = await self._calls.unless_stalled(reading, patience, None, call.is_keyless)
        return message if isinstance(message, bytes) else None

    def _hang_up_unless_it_leaves(self, writing: asyncio.Task[None], peer: str) -> None:
        """A call's status waits behind its unread message, and grpcio cannot cancel one call.

        So the whole connection has to go, though not while it carries other streams: it may be a
        gateway's.
        """

        def hang_up(_why: RequestError) -> None:
            if peer in self._streams_by_connection:
                self._stalls.begin_again(transfer)
            else:
                hang_up_soon(peer)

        transfer: Transfer = self._stalls.begin(hang_up, 0, Patience.TIMEOUT)
        writing.add_done_callback(lambda _task: self._stalls.end(transfer))


async def refuse(call: Call, context: Context, error: RequestError) -> NoReturn:
    status = grpc_status(error, call.id)
    await context.abort(status.code, status.details, status.trailing_metadata)


def _in_a_task(transfer: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(transfer)
    task.add_done_callback(_ignore_a_lost_client)
    return task


def _ignore_a_lost_client(transfer: asyncio.Task[Any]) -> None:
    """Or asyncio would log the failure of a read or write that nothing waits for any more."""
    if not transfer.cancelled():
        transfer.exception()
