"""Claims TCP ports and Unix socket files, with errors that say what to do."""

import errno
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import grpc

from ..core.address import Address
from ..core.errors import FatalError

_BACKLOG = 1024


def listen(address: Address, flag: str, mode: int) -> tuple[socket.socket, Address]:
    """The listening socket, and its address with a port of 0 filled in."""
    with _claiming(address, flag, mode):
        if address.path:
            server = socket.socket(socket.AF_UNIX)
            server.bind(address.path)
            server.listen(_BACKLOG)
            return server, address
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        server = socket.create_server(
            (address.host, address.port),
            family=family,
            backlog=_BACKLOG,
            dualstack_ipv6=address.host == "::",
        )
        return server, replace(address, port=server.getsockname()[1])


def listen_grpc(
    server: grpc.aio.Server,
    address: Address,
    flag: str,
    credentials: grpc.ServerCredentials | None,
    mode: int,
) -> Address:
    # gRPC's own failure names no cause, and it would take a live server's socket file.
    listen(address, flag, mode)[0].close()
    with _claiming(address, flag, mode):
        if credentials:
            port = server.add_secure_port(str(address), credentials)
        else:
            port = server.add_insecure_port(str(address))
    return address if address.path else replace(address, port=port)


@contextmanager
def _claiming(address: Address, flag: str, mode: int) -> Iterator[None]:
    umask = os.umask(0o777 & ~mode)  # The file must never exist with wider permissions.
    try:
        if address.path:
            _remove_stale(address.path)
        yield
    except (OSError, RuntimeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            why = f"it is in use. Stop what listens there, or give {flag} another address"
        else:
            why = str(error)
        raise FatalError(f"cannot listen on {address} ({flag}): {why}") from None
    finally:
        os.umask(umask)


def _remove_stale(path: str) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise OSError("a file that is not a socket has that name")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        if probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)
