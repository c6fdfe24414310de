"""A call that is abandoned, dropped or cancelled leaves no memory behind."""

import asyncio
import gc
import json
import time
import weakref
from contextlib import ExitStack, closing, suppress
from functools import partial

import grpc
import psutil
import pytest

from tokenside.client import AsyncRenderClient
from tokenside.core.errors import RequestError
from tokenside.core.heap import release_freed_memory
from tokenside.core.settings import ServerSettings
from tokenside.serving.calls import Calls
from tokenside.serving.stalls import Patience
from tokenside.v1 import render_pb2 as pb

from .support import folders
from .support.bodies import look, picture
from .support.media_host import MediaHost
from .support.memory import watch_peak
from .support.processes import Sidecar, wait_for
from .support.small_budget import finished, held, small_sidecar
from .support.stallers import (
    METHOD,
    half_sent_grpc,
    half_sent_http,
    unread_http,
)

MIB = 1 << 20


@pytest.fixture(scope="module")
def sidecar():
    with small_sidecar() as started:
        yield started
        assert "ERROR" not in started.log


@pytest.mark.parametrize("how", ["deadline", "cancel", "hang_up", "hang_up_while_sending"])
def test_the_body_of_an_abandoned_call_is_freed_at_once(sidecar, how):
    method, ended = sidecar.client.channel.unary_unary(METHOD), finished(sidecar)

    def abandon(body):
        request = pb.RenderChatRequest(openai_json=body).SerializeToString()
        if how == "deadline":
            assert method.future(request, timeout=0.05).code() == grpc.StatusCode.DEADLINE_EXCEEDED
            return
        send = {"hang_up": unread_http, "hang_up_while_sending": half_sent_http}.get(how)
        call = send(sidecar.port, body) if send else method.future(request)
        wait_for(lambda: held(sidecar) >= 4 * MIB)
        call.close() if send else call.cancel()
        wait_for(lambda: not held(sidecar))

    with MediaHost() as host:
        never_answered = json.dumps(look(host.url(picture(), delay=60), user="x" * 4 * MIB))
        peak_mib = watch_peak(sidecar.popen.pid)
        for _ in range(40):
            abandon(never_answered.encode())
    assert finished(sidecar) >= ended + 35
    assert peak_mib() < 60


def test_bursts_that_overload_the_server_leave_no_memory_behind(sidecar):
    front, method = sidecar.processes()[0], sidecar.client.channel.unary_unary(METHOD)
    before = front.memory_info().rss

    def growth_after_a_burst():
        calls = [method.future(bytes(8 * MIB)) for _ in range(50)]
        assert grpc.StatusCode.RESOURCE_EXHAUSTED in {call.code() for call in calls}
        time.sleep(0.3)
        return front.memory_info().rss - before

    for _ in range(6):
        growth_after_a_burst()
    # gRPC's buffers differ from one burst to the next, but a leak would never shrink.
    wait_for(lambda: growth_after_a_burst() < 80 * MIB)


def test_the_async_client_frees_a_reply_that_arrives_as_its_call_is_cancelled(sidecar):
    def resident_bytes():
        gc.collect()
        release_freed_memory()
        return psutil.Process().memory_info().rss

    async def growth_after_cancelled_calls(slow_chat):
        async with AsyncRenderClient(sidecar.address) as client:
            render = partial(client.chat, slow_chat, media_payload=pb.MEDIA_PAYLOAD_TENSORS)
            await render()
            before = resident_bytes()
            for _ in range(8):
                ended, call = finished(sidecar), asyncio.create_task(render())
                await asyncio.sleep(0.05)
                # This blocks the loop, so the reply has come and nothing has read it.
                wait_for(lambda ended=ended: finished(sidecar) > ended and not held(sidecar))
                call.cancel()
                await asyncio.sleep(0.05)
                assert call.cancelled()
            return resident_bytes() - before

    with MediaHost() as host:
        slow_chat = look(host.url(picture((1920, 1080)), delay=0.4))
        assert asyncio.run(growth_after_cancelled_calls(slow_chat)) < 50 * MIB


def test_what_a_dropped_client_held_is_freed_with_no_collection():
    class Reply:
        pass

    async def run():
        calls = Calls("test", ServerSettings(client_timeout=0.1), by_model=False)
        watching, replies = asyncio.create_task(calls.stalls.watch()), weakref.WeakSet()

        async def send(reply):
            replies.add(reply)
            await calls.unless_stalled(asyncio.Event().wait(), Patience.TIMEOUT)

        with suppress(RequestError):
            await send(Reply())
        await asyncio.sleep(0)
        watching.cancel()
        return len(replies)

    gc.disable()
    try:
        assert asyncio.run(run()) == 0
    finally:
        gc.enable()


def test_the_memory_of_dropped_grpc_messages_goes_back_to_the_kernel():
    """Or it would count as the usual size, above which the next ones get the whole budget."""
    with Sidecar(folders.model(folders.SMOLLM), "--client-timeout", "2") as sidecar:
        front = psutil.Process(sidecar.popen.pid)
        idle = front.memory_info().rss
        with ExitStack() as clients:
            for _ in range(10):
                clients.enter_context(closing(half_sent_grpc(sidecar.address, 30 * MIB)))
            wait_for(lambda: finished(sidecar) == 10)
            wait_for(lambda: front.memory_info().rss < idle + 128 * MIB, 10)
