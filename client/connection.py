"""What all the clients share: the channel, the key, and one kind of error."""

import asyncio
import copy
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, TypeVar, cast

import grpc
from google.rpc import error_details_pb2, status_pb2

from .replicas import is_a_pool, name_of

T = TypeVar("T")

_SECONDS_FOR_A_LATE_REPLY = 0.1
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # One image's tensors can be 48 MB.
    ("grpc.lb_policy_name", "round_robin"),  # Over all the addresses of a DNS name.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),  # By default, 30 s would hide new replicas.
]
_ONLY_HEALTHY = [
    (
        "grpc.service_config",
        '{"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}',
    ),
    # A replica whose machine is gone reports nothing, and only pings find that out.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class CallError(Exception):
    """A call failed. `reason` and `field` are empty if it never reached a Tokenside server."""

    def __init__(self, error: grpc.RpcError) -> None:
        self.code: grpc.StatusCode = error.code()
        self.message: str = error.details() or ""
        info = error_details_pb2.ErrorInfo()
        # Not with grpcio-status, which drops the details if a proxy has changed the message.
        for key, value in cast(Any, error.trailing_metadata()) or ():
            if key == "grpc-status-details-bin":
                for detail in status_pb2.Status.FromString(value).details:
                    detail.Unpack(info)
        self.reason: str = info.reason
        self.metadata = dict(info.metadata)
        self.field: str = self.metadata.get("field", "")
        super().__init__(f"{self.code.name}: {self.message}")


@contextmanager
def call_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise CallError(error) from None


async def reply_of(call: Awaitable[T]) -> T:
    """Waits for a unary call of `grpc.aio`. Raises `CallError`.

    grpcio never frees a reply that arrives just as its call is cancelled. So the caller of a
    cancelled call goes on at once, but the call gets a moment in which to end by itself.
    """
    waiting = asyncio.ensure_future(call)
    try:
        with call_errors():
            return await asyncio.shield(waiting)
    except asyncio.CancelledError:
        # asyncio would log an error that nothing has looked at.
        waiting.add_done_callback(lambda _: waiting.cancelled() or waiting.exception())
        waiting.get_loop().call_later(_SECONDS_FOR_A_LATE_REPLY, waiting.cancel)
        raise


class _Settings:
    default_timeout: float = 60
    _library: Any
    _stub_class: Any

    def __init__(
        self,
        address: str,
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
        check_health: bool | None = None,
    ) -> None:
        """`address` is HOST:PORT, unix:PATH, or dns:///NAME:PORT for replicas.

        `timeout` is in seconds, for each call. With `check_health`, which is the default for
        replicas, calls go only to those that report themselves healthy, while there are any.
        """
        headers = {
            **(metadata or {}),
            **({"authorization": f"Bearer {api_key}"} if api_key else {}),
        }
        self._how: dict[str, Any] = {
            "timeout": timeout or self.default_timeout,
            "metadata": tuple(headers.items()),
        }
        self._address, self._credentials = address, credentials
        self.channel = self._connect(address, [])
        checks_health = is_a_pool(address) if check_health is None else check_health
        self._healthy = self._connect(address, _ONLY_HEALTHY) if checks_health else self.channel
        self._healthy_state = self._state_of(self._healthy) if checks_health else lambda: None
        self._stubs = {one: self._stub_class(one) for one in {self.channel, self._healthy}}

    def best_channel(self) -> Any:
        """With no healthy replica any will do: one that drains serves, and others say why not."""
        is_failing = self._healthy_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE
        return self.channel if is_failing else self._healthy

    @property
    def _stub(self) -> Any:
        return self._stubs[self.best_channel()]

    def _state_of(self, channel: Any) -> Callable[[], object]:
        raise NotImplementedError

    def with_metadata(self, metadata: Mapping[str, str]) -> Self:
        """A client on the same channel, whose calls also carry these headers."""
        client = copy.copy(self)
        client._how = self._how | {"metadata": (*self._how["metadata"], *metadata.items())}
        return client

    def _connect(self, address: str, more_options: list[Any]) -> Any:
        options = [*_OPTIONS, *more_options]
        if self._credentials:
            return self._library.secure_channel(address, self._credentials, options)
        return self._library.insecure_channel(address, options)

    def _connect_to_replica(self, replica: str) -> Any:
        return self._connect(replica, [("grpc.default_authority", name_of(self._address))])


class Blocking(_Settings):
    _library = grpc
    channel: grpc.Channel

    def close(self) -> None:
        for channel in self._stubs:
            channel.close()

    def _state_of(self, channel: Any) -> Callable[[], object]:
        latest = deque[object]([None], maxlen=1)
        channel.subscribe(latest.append)  # A blocking channel has no method that gives its state.
        return lambda: latest[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Async(_Settings):
    _library = grpc.aio
    channel: grpc.aio.Channel

    async def close(self) -> None:
        for channel in self._stubs:
            await channel.close()

    def _state_of(self, channel: Any) -> Callable[[], object]:
        return channel.get_state

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
