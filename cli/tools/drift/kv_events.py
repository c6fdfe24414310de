"""Listens to a vLLM engine's KV events."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import msgspec
import zmq

from ....core.errors import FatalError

_SECONDS_TO_CONNECT = 5
_SECONDS_TO_SUBSCRIBE = 0.3
_SECONDS_FOR_AN_EVENT = 3
_SECONDS_FOR_MORE_EVENTS = 0.3


@dataclass(slots=True)
class Stored:
    """What an engine has cached of one prompt."""

    hashes: set[int | bytes] = field(default_factory=set)
    block_sizes: set[int] = field(default_factory=set)
    lookahead_tokens: int = 0


class KvEvents:
    def __init__(self, socket: "zmq.Socket[bytes]") -> None:
        self._socket = socket

    def stored(self, token_ids: list[int]) -> Stored | None:
        """Waits for the blocks of a prompt that is new from its first block. Skips all others."""
        found, deadline = Stored(), time.monotonic() + _SECONDS_FOR_AN_EVENT
        while (left := deadline - time.monotonic()) > 0 and self._socket.poll(int(left * 1000) + 1):
            for event in self._receive():
                tokens = event["token_ids"]
                is_first = bool(tokens) and token_ids[: len(tokens)] == tokens
                if event["block_hashes"] and (
                    is_first or event["parent_block_hash"] in found.hashes
                ):
                    found.hashes.update(event["block_hashes"])
                    found.block_sizes.add(event["block_size"])
                    found.lookahead_tokens = len((event.get("lookahead_token_ids") or [[]])[0])
                    deadline = time.monotonic() + _SECONDS_FOR_MORE_EVENTS
        return found if found.hashes else None

    def _receive(self) -> list[dict[str, Any]]:
        try:
            events = msgspec.msgpack.decode(self._socket.recv_multipart()[-1])[1]
            return [event for event in events if event["type"] == "BlockStored"]
        except (msgspec.DecodeError, LookupError, TypeError):
            raise FatalError("what comes from --kv-events is not vLLM's KV events") from None


@contextmanager
def listening(address: str) -> Iterator[KvEvents]:
    """As in vLLM, an address with `*` is bound. That suits an engine that connects out."""
    endpoint = address if "://" in address else f"tcp://{address}"
    with zmq.Context[zmq.Socket[bytes]]() as context, context.socket(zmq.SUB) as socket:
        socket.linger, socket.ipv6 = 0, "[" in endpoint
        socket.subscribe(b"")
        with socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED) as handshakes:
            try:
                (socket.bind if "*" in endpoint else socket.connect)(endpoint)
            except zmq.ZMQError as error:
                raise FatalError(f"--kv-events {address}: {error}") from None
            if not handshakes.poll(_SECONDS_TO_CONNECT * 1000):
                raise FatalError(
                    f"no engine publishes at {address}. Give the endpoint of its "
                    "--kv-events-config, such as tcp://engine:5557"
                )
            socket.disable_monitor()
        time.sleep(_SECONDS_TO_SUBSCRIBE)  # ZeroMQ does not tell when a subscription has arrived.
        yield KvEvents(socket)
