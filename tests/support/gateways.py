"""`tokenside up` and `tokenside gateway`, on loopback."""

from collections import Counter
from contextlib import contextmanager

from .engines import ONE_THREAD
from .processes import BIN, Process, free_port


def up(model, *flags):
    port = free_port()
    return Process(
        [BIN / "tokenside", "up", model, "--http", f"127.0.0.1:{port}", *flags], port, ONE_THREAD
    )


def address_of(server, command):
    """Of one of the children of `up`."""
    lines = [child.cmdline() for child in server.processes()[0].children()]
    (line,) = [one for one in lines if command in one]
    return line[line.index("--grpc") + 1]


def gateway(*flags, env=None):
    port = free_port()
    return Process([BIN / "tokenside", "gateway", "--port", port, *flags], port, env)


def forwarded(server):
    """How many requests it has sent on, by their result."""
    counts = Counter()
    for (name, *labels), value in server.metrics().items():
        if name == "tokenside_forwarded_total":
            counts[labels[1]] += value
    return counts


@contextmanager
def forwarding(server, result):
    """Asserts that it sends requests on within the block, and all with this result."""
    before = forwarded(server)
    yield
    assert set(forwarded(server) - before) == {result}
