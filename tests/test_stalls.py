"""Clients that stall, inflate or come all at once, against one budget of 64 MiB."""

import asyncio
import json
import signal
import socket
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given
from hypothesis import strategies as st

from tokenside.client import AsyncRenderClient, CallError
from tokenside.core.errors import RequestError
from tokenside.serving.budget import Budget, Holding
from tokenside.v1 import render_pb2 as pb

from .support import folders
from .support.bodies import chat, look, picture
from .support.engines import together
from .support.gateways import gateway
from .support.media_host import MediaHost
from .support.memory import watch_peak
from .support.processes import Sidecar, http_call, wait_for
from .support.small_budget import finished, held, small_sidecar
from .support.stallers import (
    CHECK,
    METHOD,
    ROUTE,
    WATCH,
    DeafGrpcCall,
    gzipped,
    half_sent_grpc,
    half_sent_http,
    unread_grpc,
    unread_http,
)
from .support.tap import Tap

MIB = 1 << 20
TENSORS = look(picture((1920, 1080)), mm_payload="tensors")  # 13 MB, and 17 in base64.
LARGE = json.dumps(chat("Hi", user="x" * 30 * MIB)).encode()
MOST_GROWTH_MIB = 400
GZIP = "Content-Encoding: gzip\r\n"


@pytest.fixture(scope="module")
def started():
    with small_sidecar() as sidecar:
        yield sidecar


@pytest.fixture
def sidecar(started):
    yield started
    assert "ERROR" not in started.log


@pytest.fixture
def stalled(sidecar):
    """Keeps clients open, and then checks that the server has dropped them by itself."""
    peak_mib = watch_peak(sidecar.popen.pid)
    with ExitStack() as stack:
        yield lambda client: stack.enter_context(closing(client))
        assert sidecar.client.chat(chat("Hi")).token_ids
        wait_for(lambda: not held(sidecar) and not sidecar.metrics()["tokenside_queue_depth"])
        assert sidecar.client.chat(LARGE).token_ids
    assert peak_mib() < MOST_GROWTH_MIB


def test_half_sent_gzip_uploads(sidecar, stalled):
    body = gzipped(LARGE)
    clients = [stalled(half_sent_http(sidecar.port, body, GZIP)) for _ in range(50)]
    wait_for(lambda: held(sidecar) == 50 * (len(body) - 1))
    assert {client.recv(12) for client in clients} == {b"HTTP/1.1 408"}


def test_half_sent_plain_uploads(sidecar, stalled):
    clients = [stalled(half_sent_http(sidecar.port, LARGE)) for _ in range(20)]
    assert sidecar.client.chat(chat("Hi")).token_ids
    assert {client.recv(12) for client in clients} == {b"HTTP/1.1 408", b"HTTP/1.1 429"}


@pytest.mark.parametrize("method", [METHOD, CHECK])
def test_half_sent_grpc_messages(sidecar, stalled, method):
    clients = [stalled(half_sent_grpc(sidecar.address, 30 * MIB, method)) for _ in range(30)]
    assert len(clients) * 30 > 2 * MOST_GROWTH_MIB  # Which the fixture holds the server to.


def test_a_large_request_takes_the_room_of_a_half_sent_grpc_message(sidecar, stalled):
    stalled(half_sent_grpc(sidecar.address, 30 * MIB))
    assert sidecar.client.chat(LARGE).token_ids


def test_a_half_sent_grpc_message_is_dropped_even_if_there_is_room(sidecar, stalled):
    dropped = "tokenside_requests_total", "DEADLINE_EXCEEDED", "RenderChat"
    before = sidecar.metrics()[dropped]
    stalled(half_sent_grpc(sidecar.address, 1000))
    wait_for(lambda: sidecar.metrics()[dropped] > before)


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_replies_that_are_never_read(sidecar, stalled, transport):
    before = finished(sidecar)
    for _ in range(30):
        over_http = transport == "http"
        stalled(
            unread_http(sidecar.port, TENSORS)
            if over_http
            else unread_grpc(sidecar.address, TENSORS)
        )
    wait_for(lambda: 13 * MIB < held(sidecar) <= 64 * MIB)
    assert sidecar.client.chat(chat("Hi")).token_ids
    wait_for(lambda: finished(sidecar) > before + 30, 60)


@pytest.mark.parametrize("method", [CHECK, WATCH])
def test_a_health_reply_that_is_never_read(sidecar, stalled, method):
    assert stalled(DeafGrpcCall(sidecar.address, method)).is_closed_by_the_server.wait(30)


def test_whole_bodies_that_inflate(sidecar, stalled):
    body, bomb = gzipped(LARGE), gzipped(bytes(200 * MIB))
    method = sidecar.client.channel.unary_unary(METHOD)

    def over_http(data):
        return http_call(sidecar.port, ROUTE, data, {"Content-Encoding": "gzip"})[0]

    with ThreadPoolExecutor(30) as threads:
        assert set(threads.map(over_http, [body] * 30)) == {200, 429}
        assert set(threads.map(over_http, [bomb] * 30)) <= {413, 429}
    assert (over_http(bomb), over_http(body[:-9]), over_http(b"junk")) == (413, 400, 400)
    calls = [method.future(bytes(40 * MIB), compression=grpc.Compression.Gzip) for _ in range(12)]
    assert {call.code() for call in calls} == {grpc.StatusCode.RESOURCE_EXHAUSTED}


def test_compressed_requests_are_served(sidecar):
    body = json.dumps(chat("Hi " * 999)).encode()
    expected = sidecar.client.chat(body).token_ids
    for name, bits in (("gzip", 31), ("deflate", 15), ("deflate", -15)):
        data, headers = zlib.compress(body, wbits=bits), {"Content-Encoding": name}
        assert sidecar.post(ROUTE, data, headers)[1]["token_ids"] == expected
    members = gzipped(body[:99]) + gzipped(body[99:])
    assert sidecar.post(ROUTE, members, {"Content-Encoding": "gzip"})[1]["token_ids"] == expected
    request = pb.RenderChatRequest(openai_json=body).SerializeToString()
    check = health_pb2_grpc.HealthStub(sidecar.client.channel).Check
    for compression in (grpc.Compression.Gzip, grpc.Compression.Deflate):
        reply = sidecar.client.channel.unary_unary(METHOD)(request, compression=compression)
        assert pb.RenderChatResponse.FromString(reply).prompt.token_ids == expected
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            check(health_pb2.HealthCheckRequest(service="a" * 999), compression=compression)


def test_downloads_count_too(sidecar):
    file = picture() + bytes(10 * MIB)
    with MediaHost() as host, ThreadPoolExecutor(10) as threads:
        bodies = [look(host.url(file), host.url(picture(), delay=60)) for _ in range(10)]
        calls = [threads.submit(sidecar.client.chat, body) for body in bodies]
        wait_for(lambda: sum(call.done() for call in calls) >= 6)
        assert 10 * MIB < held(sidecar) <= 64 * MIB
        host.release.set()
        reasons = {call.exception() and call.exception().reason for call in calls}
    assert reasons == {None, "OVERLOADED"}


def test_a_connection_that_never_finishes_its_head_is_closed():
    hasty = Sidecar(folders.SMOLLM, "--client-timeout", "0.2")
    with hasty, socket.create_connection(("127.0.0.1", hasty.port), 30) as connection:
        connection.sendall(b"POST / HTTP/1.1\r\nHost")
        assert connection.recv(1) == b""


def test_a_burst_is_served_or_refused_and_counted(sidecar):
    async def burst():
        async def one():
            try:
                return "OK" if (await client.chat(chat("Hi"))).token_ids else "EMPTY"
            except CallError as error:
                return error.reason

        async with AsyncRenderClient(sidecar.address) as client:
            await client.model_info()
            sidecar.processes()[0].suspend()  # So that all have arrived when it next looks.
            asyncio.get_running_loop().call_later(1, sidecar.processes()[0].resume)
            return Counter(await asyncio.gather(*(one() for _ in range(5000))))

    before = finished(sidecar)
    outcomes = asyncio.run(burst())
    assert outcomes["OK"] and outcomes.keys() <= {"OK", "OVERLOADED"}
    assert finished(sidecar) == before + 5001


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 40).map(lambda n: n * 100_000))))
def test_the_budget_adds_up_and_leaves_room_for_small_calls(changes):
    budget = Budget(8 * MIB)
    holdings = [Holding(budget) for _ in range(10)]
    for index, size in changes:
        with suppress(RequestError):
            holdings[index].resize(size, is_reply=index % 2)
        assert budget.held == sum(one.size for one in holdings) <= 8 * MIB
        assert (
            budget.held_by_large == sum(one.size for one in holdings if one.size > MIB) <= 6 * MIB
        )


def test_a_gateway_drops_a_client_that_does_not_read_the_engines_reply(sidecar):
    route, echo = "/v1/embeddings", Tap()
    flags = "--render", sidecar.address, "--engine", echo.url, "--client-timeout", "1"
    with together(echo, gateway(*flags)) as (_, ours):
        assert http_call(ours.port, route, LARGE)[:2] == (200, LARGE)
        with closing(unread_http(ours.port, LARGE, route)) as client:
            wait_for(lambda: ours.metrics()["tokenside_requests_total", "DEADLINE_EXCEEDED", route])
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, MIB)
            with suppress(ConnectionResetError):
                assert len(client.makefile("rb").read()) < len(LARGE)
        assert http_call(ours.port, route, b"{}")[:2] == (200, b"{}")


def test_sigterm_waits_for_a_reply_that_is_read_slowly(sidecar):
    """Last, since it stops the shared sidecar."""
    deaf_watcher = DeafGrpcCall(sidecar.address, WATCH)  # Which must not hold the end up.
    with closing(unread_http(sidecar.port, TENSORS)) as client, closing(deaf_watcher):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, MIB)
        reply = client.makefile("rb")
        data = reply.read(100)
        sidecar.popen.send_signal(signal.SIGTERM)
        while piece := reply.read(2 * MIB):
            data += piece
            time.sleep(0.7)
    assert json.loads(data.partition(b"\r\n\r\n")[2])["features"]["kwargs_data"]
    assert sidecar.popen.wait(20) == 0
