"""What an address says of the replicas behind it."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

_LISTS = ("ipv4:", "ipv6:")
_NAME = "dns:"


def is_a_pool(address: str) -> bool:
    return address.startswith((_NAME, *_LISTS))


def replicas_of(address: str) -> list[str]:
    """The address of each, or none if the address has no more than one. It may wait for DNS."""
    if address.startswith(_LISTS):
        return address.partition(":")[2].split(",")
    if not address.startswith("unix"):
        with suppress(OSError, ValueError):
            name = urlsplit(f"//{name_of(address)}")
            found = socket.getaddrinfo(name.hostname, name.port or 443, type=socket.SOCK_STREAM)
            pairs = {(str(one[4][0]), int(one[4][1])) for one in found}
            if len(pairs) > 1:
                return [f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}" for ip, port in pairs]
    return []


def name_of(address: str) -> str:
    """The HOST:PORT that a replica's certificate is held against."""
    if address.startswith(_LISTS):
        return replicas_of(address)[0]
    return address.removeprefix(_NAME).rpartition("/")[2]
