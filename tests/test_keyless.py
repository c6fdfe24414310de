"""Health and reflection need no key, so under the default limits they must cost little."""

import time
from contextlib import ExitStack, closing

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from tokenside.core.settings import ServerSettings

from .support import folders
from .support.bodies import chat
from .support.memory import watch_peak
from .support.processes import Sidecar, wait_for
from .support.setups import on
from .support.stallers import CHECK, REFLECT, WATCH, half_sent_grpc

MIB = 1 << 20
SERVING = HealthCheckResponse(status="SERVING").SerializeToString()
EMPTY_FIELDS = b"\x0a\x00" * 1_000_000


def own_connection(pair):
    return grpc.insecure_channel(pair.sidecar.address, [("grpc.use_local_subchannel_pool", 1)])


@on("smollm2")
@pytest.mark.parametrize("method", [CHECK, WATCH, REFLECT])
def test_a_message_that_inflates_is_refused_after_a_few_kilobytes(pair, method):
    long_name = HealthCheckRequest(service="a" * 100 * MIB).SerializeToString()
    peak_mib = watch_peak(pair.sidecar.popen.pid)
    with own_connection(pair) as channel:
        calls = [
            channel.unary_stream(method)(message, compression=grpc.Compression.Gzip, timeout=60)
            for message in [long_name] * 2 + [EMPTY_FIELDS] * 20
        ]
        for call in calls:
            with pytest.raises(grpc.RpcError, match=r"(?s)RESOURCE_EXHAUSTED.*may hold 4 KiB"):
                next(call)
    assert peak_mib() < 20


@on("smollm2")
def test_large_messages_that_arrive_slowly_get_no_part_of_the_budget(pair):
    front = pair.sidecar.processes()[0]
    idle = front.memory_info().rss
    with ExitStack() as clients:
        for _ in range(16):
            clients.enter_context(closing(half_sent_grpc(pair.sidecar.address, 30 * MIB, WATCH)))
        wait_for(lambda: front.memory_info().rss < idle + 100 * MIB, 5)
        assert pair.client.chat(chat("Hi")).token_ids


@on("smollm2")
def test_open_calls_are_bounded_and_one_client_cannot_take_anothers(pair):
    with own_connection(pair) as greedy, own_connection(pair) as other:

        def is_taken(watch):
            try:
                return next(watch) == SERVING
            except grpc.RpcError as error:
                assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
                return False

        watches = [greedy.unary_stream(WATCH)(b"") for _ in range(400)]
        assert sum(map(is_taken, watches)) == 2 + 256
        others_watch = other.unary_stream(WATCH)(b"")
        assert is_taken(others_watch)
        assert other.unary_unary(CHECK)(b"") == SERVING
        for watch in watches:
            watch.cancel()
        wait_for(lambda: greedy.unary_unary(CHECK).future(b"").code() == grpc.StatusCode.OK)


@on("smollm2")
def test_a_watch_cannot_leave_a_second_message_with_the_server(pair):
    with own_connection(pair) as channel:
        watch = channel.stream_stream(WATCH)(iter([b"", bytes(4 * MIB)]), timeout=60)
        with pytest.raises(grpc.RpcError, match="takes one message"):
            next(watch)


@on("smollm2")
def test_a_flood_of_large_messages_stays_within_the_budget_and_is_freed(pair):
    front = pair.sidecar.processes()[0]
    idle, peak_mib = front.memory_info().rss, watch_peak(front.pid)
    with own_connection(pair) as channel:
        calls = [channel.unary_unary(CHECK).future(bytes(4 * MIB)) for _ in range(250)]
        assert {call.code() for call in calls} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
    assert peak_mib() < ServerSettings().budget_bytes / MIB
    wait_for(lambda: front.memory_info().rss < idle + 50 * MIB)


def test_a_probe_is_not_blamed_for_the_memory_of_a_large_request():
    def late_message():
        time.sleep(0.2)
        yield b""

    # A sidecar that has served floods would put the request into memory that they have freed.
    with Sidecar(folders.SMOLLM) as sidecar:
        front, check = sidecar.processes()[0], sidecar.client.channel.stream_unary(CHECK)
        idle = front.memory_info().rss
        with closing(half_sent_grpc(sidecar.address, 120 * MIB)):
            wait_for(lambda: front.memory_info().rss > idle + 80 * MIB)
            assert check(late_message(), timeout=60) == SERVING
        wait_for(lambda: front.memory_info().rss < idle + 50 * MIB)
