"""gRPC calls on an asyncio loop, straight from the completion queue that grpcio's servers use.

`grpc.aio` has three tasks for a call, and wakes the loop for each of its steps. Here a thread takes
the first steps itself, and wakes the loop once, with the call and its message. That takes a fifth
off a short call. No other part of the servers uses grpcio's private names.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from functools import partial
from time import monotonic, time
from typing import Any, NamedTuple, NoReturn, TypeVar

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

log = logging.getLogger(__name__)
T = TypeVar("T")
_Job = Callable[[], object] | None
"""What the loop must do about an event. A step's tag is the function that makes this of it."""

_NO_FLAGS = 0
_NEVER = 1e15  # gRPC gives a later time for a call with no deadline.
_WAIT_FOR_MESSAGE_SECONDS = 0.001
_NEW_CALL = object()


class Status(NamedTuple):
    code: grpc.StatusCode
    details: str = ""
    trailing_metadata: Any = None


_OK = Status(grpc.StatusCode.OK)


class Rpc:
    """One call. Its task is cancelled when its client leaves, or its deadline passes."""

    def __init__(self, event: Any, loop: asyncio.AbstractEventLoop) -> None:
        """Runs on the polling thread."""
        self.method: str = event.call_details.method.decode(errors="replace")
        self.headers: Mapping[str, str] = dict(event.invocation_metadata or ())
        wall_time: float = event.call_details.deadline
        self.deadline = wall_time - time() + monotonic() if wall_time < _NEVER else None
        """On the clock of `time.monotonic`."""
        self._call, self._loop = event.call, loop
        self._task: asyncio.Task[None] | None = None
        self._has_sent_headers = self._has_finished = False
        closing = cygrpc.ReceiveCloseOnServerOperation(_NO_FLAGS)
        self._call.start_server_batch((closing,), self._on_close)
        self._first_read: asyncio.Future[bytes | None] | None = None

    def begin_reading(self) -> None:
        """Runs on the polling thread, before the loop has the call."""
        self._first_read = self._receive()

    def peer(self) -> str:
        return self._call.peer().decode() if self._call else ""

    async def read(self) -> bytes | None:
        """None if the client sends no more."""
        reading, self._first_read = self._first_read or self._receive(), None
        return await reading

    async def write(self, message: bytes) -> None:
        if not await self._send(cygrpc.SendMessageOperation(message, _NO_FLAGS)):
            raise asyncio.CancelledError  # The client has left.

    async def finish(self, status: Status = _OK, last_message: bytes | None = None) -> None:
        """Returns once all has left, or the client has."""
        code, details, trailers = status.code.value[0], status.details, status.trailing_metadata
        steps = [cygrpc.SendStatusFromServerOperation(trailers, code, details.encode(), _NO_FLAGS)]
        if last_message is not None:
            steps.insert(0, cygrpc.SendMessageOperation(last_message, _NO_FLAGS))
        sending, self._has_finished = self._send(*steps), True
        await sending

    async def abort(self, status: Status) -> NoReturn:
        await self.finish(status)
        raise asyncio.CancelledError

    def run(self, serving: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._task = self._loop.create_task(serving)
        self._task.add_done_callback(self._release)
        return self._task

    def _receive(self) -> asyncio.Future[bytes | None]:
        return self._start((cygrpc.ReceiveMessageOperation(_NO_FLAGS),), _message_in)

    def _send(self, *steps: Any) -> asyncio.Future[bool]:
        if not self._has_sent_headers:
            steps = (cygrpc.SendInitialMetadataOperation(None, _NO_FLAGS), *steps)
        self._has_sent_headers = True
        return self._start(steps, _has_succeeded)

    def _start(self, steps: tuple[Any, ...], result_of: Callable[[Any], T]) -> asyncio.Future[T]:
        """As the result, the event would make a cycle with its tag, and keep a message alive."""
        done = self._loop.create_future()
        error = self._call.start_server_batch(
            steps, lambda event: partial(_resolve, done, result_of(event))
        )
        if error != cygrpc.CallError.ok:
            raise RuntimeError(f"gRPC refused a step of {self.method} with the code {error}")
        return done

    def _on_close(self, event: Any) -> _Job:
        if not event.batch_operations[0].cancelled():
            return None
        # A task that is cancelled before its first step never runs, so the call would go uncounted.
        return partial(self._loop.call_soon, self._cancel)

    def _cancel(self) -> None:
        if self._task and not self._has_finished:
            self._task.cancel()

    def _release(self, task: asyncio.Task[None]) -> None:
        """The server cannot stop while anything holds one of gRPC's calls."""
        if not self._has_finished and task.cancelled():
            self._call.cancel()
        elif not self._has_finished:
            log.error("A gRPC call ended with no status", exc_info=task.exception())
            self._call.cancel(cygrpc.StatusCode.internal, b"The server failed. Its log says why.")
        self._call = self._task = self._first_read = None


class CoreServer:
    def __init__(
        self,
        options: Mapping[str, int],
        serve: Callable[[Rpc], Coroutine[Any, Any, None]],
        is_welcome: Callable[[Rpc], bool],
    ) -> None:
        """`is_welcome` runs on the polling thread. If it says no, only `serve` can start a read."""
        self._serve, self._is_welcome = serve, is_welcome
        self._tasks = set[asyncio.Task[None]]()
        self._calls_arrived = self._calls_begun = 0  # Each is written by one thread.
        self._loop = asyncio.get_running_loop()
        self._queue = cygrpc.CompletionQueue()
        self._server = cygrpc.Server(tuple(options.items()), False)
        self._server.register_completion_queue(self._queue)
        self._thread = threading.Thread(target=self._poll, name="grpc-events", daemon=True)
        self._stopped, self._is_polling = asyncio.Event(), False

    def add_port(self, address: str, credentials: Any) -> int:
        """`credentials` are a `grpc.ServerCredentials`, or None."""
        native = credentials._credentials if credentials else None
        if not (port := self._server.add_http2_port(address.encode(), native)):
            raise RuntimeError(f"gRPC could not bind {address}")
        return port

    def start(self) -> None:
        self._server.start()
        self._is_polling = True
        self._ask_for_a_call()
        self._thread.start()

    async def stop(self, grace_seconds: float) -> None:
        if not self._is_polling:
            return
        self._server.shutdown(self._queue, self._on_stopped)
        try:
            await asyncio.wait_for(self._stopped.wait(), grace_seconds)
        except TimeoutError:
            self._server.cancel_all_calls()
            await self._stopped.wait()
        self._thread.join()
        for task in self._tasks:  # Their last events can come after the server's.
            if not task.cancelling():
                task.cancel()

    def _poll(self) -> None:
        while self._is_polling:
            try:
                self._pass_on_next_events()
            except Exception:
                log.exception("A gRPC event was lost")

    def _pass_on_next_events(self) -> None:
        event = self._queue.poll()
        jobs = [self._job_for(event)]
        try:
            if event.tag is _NEW_CALL:  # The next is most likely its message.
                jobs.append(self._job_for(self._queue.poll(time() + _WAIT_FOR_MESSAGE_SECONDS)))
        finally:
            if any(jobs):
                self._loop.call_soon_threadsafe(_run_all, jobs)

    def _job_for(self, event: Any) -> _Job:
        if event.completion_type == cygrpc.CompletionType.queue_timeout:
            return None
        if event.tag is not _NEW_CALL:
            return event.tag(event)
        self._ask_for_a_call()
        if not event.success:
            return None
        rpc = Rpc(event, self._loop)
        # Nothing watches the memory of a call that the loop has not seen, so only one may read.
        if self._calls_arrived == self._calls_begun and self._is_welcome(rpc):
            rpc.begin_reading()
        self._calls_arrived += 1
        return partial(self._begin, rpc)

    def _ask_for_a_call(self) -> None:
        with suppress(ValueError):  # The server is stopping.
            self._server.request_call(self._queue, self._queue, _NEW_CALL)

    def _begin(self, rpc: Rpc) -> None:
        self._calls_begun += 1
        self._tasks.add(task := rpc.run(self._serve(rpc)))
        task.add_done_callback(self._tasks.discard)

    def _on_stopped(self, _event: object) -> _Job:
        self._is_polling = False
        return self._stopped.set


def _message_in(event: Any) -> bytes | None:
    return event.batch_operations[0].message()


def _has_succeeded(event: Any) -> bool:
    return bool(event.success)


def _resolve(future: asyncio.Future[T], result: T) -> None:
    if not future.cancelled():
        future.set_result(result)


def _run_all(jobs: list[_Job]) -> None:
    for job in filter(None, jobs):
        job()
