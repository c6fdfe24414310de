"""Closes a gRPC client's connection. grpcio has no other way to free a reply that is not read."""

import os
import socket
import struct
from contextlib import suppress
from urllib.parse import unquote

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def hang_up(peer: str) -> None:
    """`peer` is as gRPC names it. The clients of a Unix socket have no names, and so stay."""
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    if not peer.startswith(("ipv4:", "ipv6:")):
        return
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):  # It is not connected, or has just been closed.
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as connection:
                    if _goes_to(connection, host.strip("[]"), int(port)):
                        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                        connection.shutdown(socket.SHUT_RDWR)


def _goes_to(connection: socket.socket, host: str, port: int) -> bool:
    if connection.family not in (socket.AF_INET, socket.AF_INET6):
        return False
    its_host, its_port, *_ = connection.getpeername()
    return (its_host.removeprefix("::ffff:"), its_port) == (host.partition("%")[0], port)
