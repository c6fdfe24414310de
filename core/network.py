"""Which addresses a request may make the server fetch from."""

from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

_NAT64 = IPv6Network("64:ff9b::/96")


def is_public(address: str) -> bool:
    """Whether `address` is a plainly written unicast address on the public internet."""
    try:
        ip = ip_address(address)
    except ValueError:
        return False  # Such as "2130706433", which the C library reads as 127.0.0.1.
    if isinstance(ip, IPv6Address):
        if ip.is_site_local:
            return False
        # These forms carry an IPv4 address, which is where the packets end up.
        carried = IPv4Address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 else None
        ip = ip.ipv4_mapped or ip.sixtofour or carried or ip
    return ip.is_global and not (ip.is_multicast or ip.is_reserved)
