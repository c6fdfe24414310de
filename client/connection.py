"""What all the clients share: the channel, the key, and one kind of error."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, cast

import grpc
from google.rpc import error_details_pb2, status_pb2

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # One image's tensors can be 48 MB.
    ("grpc.lb_policy_name", "round_robin"),  # Over all the addresses of a DNS name.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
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
        self.field: str = info.metadata.get("field", "")
        super().__init__(f"{self.code.name}: {self.message}")


@contextmanager
def call_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise CallError(error) from None


class _Settings:
    default_timeout: float = 60

    def __init__(
        self,
        address: str,
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """`address` is HOST:PORT or unix:PATH, and `timeout` is in seconds, for each call."""
        headers = {
            **(metadata or {}),
            **({"authorization": f"Bearer {api_key}"} if api_key else {}),
        }
        self._how: dict[str, Any] = {
            "timeout": timeout or self.default_timeout,
            "metadata": tuple(headers.items()),
        }
        self._open(address, credentials)

    def _open(self, address: str, credentials: grpc.ChannelCredentials | None) -> None:
        raise NotImplementedError


class Blocking(_Settings):
    def _open(self, address: str, credentials: grpc.ChannelCredentials | None) -> None:
        self.channel = (
            grpc.secure_channel(address, credentials, _OPTIONS)
            if credentials
            else grpc.insecure_channel(address, _OPTIONS)
        )

    def close(self) -> None:
        self.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Async(_Settings):
    def _open(self, address: str, credentials: grpc.ChannelCredentials | None) -> None:
        self.channel = (
            grpc.aio.secure_channel(address, credentials, _OPTIONS)
            if credentials
            else grpc.aio.insecure_channel(address, _OPTIONS)
        )

    async def close(self) -> None:
        await self.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
