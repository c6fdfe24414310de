"""The front's orders to the parent, and the parent's answers."""

import socket
import zlib

import msgspec

from ...core.memory_file import memory_file
from ...core.model_files import ModelFile
from ...core.results import ModelInfo
from ...core.settings import RenderSettings

MAX_BYTES = 1 << 20


class Load(msgspec.Struct, tag=True):
    settings: RenderSettings
    files: tuple[ModelFile, ...]


class Change(msgspec.Struct, tag=True):
    files: tuple[ModelFile, ...] | None
    """None undoes the last change."""


class Fork(msgspec.Struct, tag=True):
    """Comes with the new worker's end of a socket pair, and its shared memory."""


class Kill(msgspec.Struct, tag=True):
    pid: int


class Failed(msgspec.Struct):
    file: str
    step: str
    why: str


class Loaded(msgspec.Struct):
    """The answer to `Load` and to `Change`."""

    models: list[ModelInfo]
    failures: list[Failed]
    has_changed: bool = False


Order = Load | Change | Fork | Kill


def send_order(channel: socket.socket, order: Order, *fds: int) -> None:
    """Sends it as a file: a datagram holds about 200 KB, and models' files may hold templates."""
    with open(memory_file("tokenside-order"), "wb") as file:
        file.write(msgspec.msgpack.encode(order))
        file.flush()
        socket.send_fds(channel, [b"!"], [file.fileno(), *fds])


def receive_order(channel: socket.socket) -> tuple[Order | None, list[int]]:
    """Gives the order and the descriptors that came with it, or None if the front has gone."""
    if not (fds := socket.recv_fds(channel, 1, 3)[1]):
        return None, []
    with open(fds[0], "rb") as file:
        file.seek(0)
        return msgspec.msgpack.decode(file.read(), type=Order), fds[1:]


def encode(outcome: Loaded) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(outcome))


def decode_outcome(data: bytes) -> Loaded:
    return msgspec.msgpack.decode(zlib.decompress(data), type=Loaded)
