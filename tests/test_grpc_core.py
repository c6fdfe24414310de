"""The driver of grpcio's completion queue, on a real socket and with a loop that is held up."""

import asyncio
import time
from contextlib import asynccontextmanager

import grpc
import pytest

from tokenside.serving.grpc_core import CoreServer

from .support.processes import wait_for

MIB = 1 << 20


@asynccontextmanager
async def serving(serve, is_welcome=lambda _rpc: True):
    """Gives the server, and a function that starts a call."""
    server = CoreServer({"grpc.max_receive_message_length": -1}, serve, is_welcome)
    port = server.add_port("127.0.0.1:0", None)
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        await asyncio.to_thread(grpc.channel_ready_future(channel).result, 10)
        try:
            yield server, channel.unary_unary("/test.Service/Method").future
        finally:
            await server.stop(0)


def test_a_call_that_expires_while_the_loop_is_busy_is_still_seen():
    async def run():
        seconds_left = asyncio.Queue()

        async def serve(rpc):
            try:
                await asyncio.Event().wait()
            finally:
                seconds_left.put_nowait(rpc.deadline - time.monotonic())

        async with serving(serve) as (_, start):
            start(b"", timeout=1).exception()  # This blocks the loop.
            time.sleep(0.2)
            return await asyncio.wait_for(seconds_left.get(), 10)

    assert asyncio.run(run()) < 0


@pytest.mark.parametrize(("is_welcome", "most_read"), [(False, 0), (True, 1)])
def test_at_most_one_message_is_read_while_the_loop_is_busy(is_welcome, most_read):
    async def run():
        were_read = []

        async def serve(rpc):
            were_read.append(rpc._first_read is not None)
            await rpc.finish(last_message=b"%d" % len(await rpc.read()))

        async with serving(serve, lambda _rpc: is_welcome) as (server, start):
            calls = [start(bytes(MIB), timeout=30) for _ in range(10)]
            wait_for(lambda: server._calls_arrived == 10)  # This blocks the loop.
            return were_read, {await asyncio.to_thread(call.result) for call in calls}

    were_read, sizes = asyncio.run(run())
    assert sizes == {b"%d" % MIB}
    assert sum(were_read) == most_read


def test_a_fault_is_an_internal_error_and_the_next_call_works(caplog):
    async def serve(rpc):
        await rpc.finish(last_message=b"%d" % int(await rpc.read()))

    async def run():
        async with serving(serve) as (_, start):
            failure = await asyncio.to_thread(start(b"no number").exception, 10)
            return failure.code(), await asyncio.to_thread(start(b"7").result, 10)

    assert asyncio.run(run()) == (grpc.StatusCode.INTERNAL, b"7")
    assert "ValueError" in caplog.text
