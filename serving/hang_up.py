"""Closes a gRPC client's connection. grpcio has no other way to free a reply that is not read."""

import asyncio
import os
import socket
import struct
from contextlib import suppress
from urllib.parse import unquote

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_peers: set[tuple[str, int]] = set()


def hang_up_soon(peer: str) -> None:
    """`peer` is as gRPC names it. The clients of a Unix socket have no names, and so stay."""
    if peer.startswith(("ipv4:", "ipv6:")):
        if not _peers:  # One search serves all who are dropped together.
            asyncio.get_running_loop().call_soon(_hang_up)
        host, _, port = unquote(peer).partition(":")[2].rpartition(":")
        _peers.add((host.strip("[]").partition("%")[0], int(port)))


def _hang_up() -> None:
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):  # It is not connected, or has just been closed.
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as connection:
                    if _peer_of(connection) in _peers:
                        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                        connection.shutdown(socket.SHUT_RDWR)
    _peers.clear()


def _peer_of(connection: socket.socket) -> tuple[str, int] | None:
    if connection.family not in (socket.AF_INET, socket.AF_INET6):
        return None
    host, port, *_ = connection.getpeername()
    return host.removeprefix("::ffff:"), port
