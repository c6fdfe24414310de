"""Workers that die or hang, overload, and the ends of a sidecar's life."""

import os
import signal
import socket
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tokenside.client import CallError, RenderClient
from tokenside.v1.render_pb2 import RenderChatRequest
from tokenside.v1.render_pb2_grpc import RenderServiceStub

from .support import folders
from .support.bodies import chat
from .support.busy import ENDLESS, busy_worker, slow
from .support.processes import Sidecar, http_call, tokenside, wait_for

TRUSTING = (folders.SMOLLM, "--trust-request-chat-template")
ROUTE = "/v1/chat/completions/render"


@pytest.fixture(scope="module")
def started():
    limits = ("--render-timeout", "5", "--max-queue", "8", "--max-queue-mb", "1")
    with Sidecar(*TRUSTING, *limits) as sidecar:
        yield sidecar


@pytest.fixture
def sidecar(started):
    assert started.client.chat(chat("Hi")).token_ids
    yield started
    assert started.client.chat(chat("Hi")).token_ids
    wait_for(lambda: started.metrics()["tokenside_queue_bytes"] == 0)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(32) as pool:
        yield pool


def grpc_health(client):
    reply = health_pb2_grpc.HealthStub(client.channel).Check(
        health_pb2.HealthCheckRequest(), timeout=10, wait_for_ready=True
    )
    return reply.ServingStatus.Name(reply.status)


def queued(sidecar, count):
    wait_for(
        lambda: sidecar.metrics()["tokenside_queue_depth"] == count, what=f"a queue of {count}"
    )


class Paused:
    """Holds the worker still with one request in it, so that all others have to queue."""

    def __init__(self, sidecar, threads):
        self._sidecar, self._threads = sidecar, threads

    def __enter__(self):
        (self.worker,) = self._sidecar.workers()
        self.worker.suspend()
        self.held = self._threads.submit(self._sidecar.client.chat, chat("Held"))
        wait_for(lambda: self._sidecar.metrics()["tokenside_queue_bytes"])
        return self

    def __exit__(self, *_):
        if self.worker.is_running():
            self.worker.resume()


def test_a_killed_worker_loses_no_request(sidecar, threads):
    expected = [sidecar.client.chat(chat(text)) for text in ("Held", "Queued")]
    before = sidecar.metrics()["tokenside_worker_restarts_total", "died"]
    with Paused(sidecar, threads) as paused:
        waiting = threads.submit(sidecar.client.chat, chat("Queued"))
        queued(sidecar, 1)
        paused.worker.kill()
        assert [paused.held.result(), waiting.result()] == expected
        wait_for(lambda: not paused.worker.is_running())
    assert sidecar.metrics()["tokenside_worker_restarts_total", "died"] == before + 1


def test_a_request_is_retried_only_once(sidecar, threads):
    call = threads.submit(sidecar.client.chat, ENDLESS)
    for _ in range(2):
        wait_for(lambda: sidecar.metrics()["tokenside_workers"] == 1)
        worker = busy_worker(sidecar)
        worker.kill()
        wait_for(lambda gone=worker: not gone.is_running())
    assert (call.exception().code.name, call.exception().reason) == ("UNAVAILABLE", "WORKER_LOST")


def test_a_render_past_its_limit_ends_with_its_worker(sidecar, threads):
    stuck = threads.submit(sidecar.client.chat, ENDLESS)
    worker = busy_worker(sidecar)
    behind = threads.submit(sidecar.client.chat, chat("Behind"))
    assert (sidecar.health(), grpc_health(sidecar.client)) == (200, "SERVING")
    assert not stuck.done()  # So health did not wait for the render.
    assert (stuck.exception().code.name, stuck.exception().reason) == (
        "DEADLINE_EXCEEDED",
        "RENDER_TIMEOUT",
    )
    assert behind.result().token_ids
    wait_for(lambda: not worker.is_running())
    assert sidecar.metrics()["tokenside_worker_restarts_total", "timeout"] == 1


def test_the_queue_is_bounded_in_count(sidecar, threads):
    with Paused(sidecar, threads):
        calls = [threads.submit(sidecar.client.chat, chat("Hi")) for _ in range(8)]
        queued(sidecar, 8)
        with pytest.raises(CallError, match=r"RESOURCE_EXHAUSTED.*--max-queue\)"):
            sidecar.client.chat(chat("Hi"))
        status, _, headers = http_call(sidecar.port, ROUTE, chat("Hi"))
        assert (status, headers["Retry-After"]) == (429, "1")
    assert all(call.result().token_ids for call in calls)


def test_the_queue_is_bounded_in_bytes(sidecar, threads):
    large = chat("Hi", user="x" * 600_000)
    with Paused(sidecar, threads):
        call = threads.submit(sidecar.client.chat, large)
        queued(sidecar, 1)
        with pytest.raises(CallError, match=r"RESOURCE_EXHAUSTED.*--max-queue-mb"):
            sidecar.client.chat(large)
    assert call.result().token_ids


def test_expired_and_cancelled_work_is_skipped(sidecar, threads):
    stub, before = RenderServiceStub(sidecar.client.channel), sidecar.metrics()
    request = RenderChatRequest(openai_json=b'{"messages": [{"role": "user", "content": "Hi"}]}')
    with Paused(sidecar, threads) as paused:
        expiring = stub.RenderChat.future(request, timeout=0.5)
        queued(sidecar, 1)
        cancelled = stub.RenderChat.future(request)
        with socket.create_connection(("127.0.0.1", sidecar.port)) as hung_up:
            head = f"POST {ROUTE} HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
            hung_up.sendall(f"{head}Content-Length: 2\r\n\r\n{{}}".encode())
            assert expiring.exception().code() == grpc.StatusCode.DEADLINE_EXCEEDED
            wait_for(
                lambda: (
                    sidecar.metrics()["tokenside_skipped_total"] > before["tokenside_skipped_total"]
                )
            )
            queued(sidecar, 2)
        cancelled.cancel()
        queued(sidecar, 0)
    paused.held.result()
    after, rendered = sidecar.metrics(), ("tokenside_stage_seconds_count", "worker")
    assert after["tokenside_skipped_total"] - before["tokenside_skipped_total"] == 3
    assert after[rendered] - before[rendered] == 1


def test_overload_with_deadlines_is_refused_early_and_passes_at_once(sidecar, threads):
    for _ in range(8):
        sidecar.client.chat(slow(100))

    def insist(_):
        outcomes, until = [], time.monotonic() + 3
        with RenderClient(sidecar.address, timeout=1) as client:
            while time.monotonic() < until:
                try:
                    outcomes.append("OK" if client.chat(slow(100)).token_ids else "EMPTY")
                except CallError as error:
                    outcomes.append(error.code.name)
                    time.sleep(0.1)
        return outcomes

    outcomes = [outcome for some in threads.map(insist, range(12)) for outcome in some]
    assert set(outcomes) <= {"OK", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED"}
    assert outcomes.count("OK")
    assert outcomes.count("RESOURCE_EXHAUSTED") > outcomes.count("DEADLINE_EXCEEDED")
    queued(sidecar, 0)


def test_every_thread_pool_has_one_thread(sidecar):
    sidecar.client.completion({"prompt": ["word " * 5000] * 8, "return_token_offsets": True})
    (worker,) = sidecar.workers()
    assert worker.parent().num_threads() == 1  # Or forking it would not be safe.
    assert worker.num_threads() <= 3


@pytest.mark.parametrize("flag", ["--grpc", "--http", "--admin"])
def test_a_port_in_use_is_a_clear_error(sidecar, flag):
    listeners = {"--grpc": "127.0.0.1:0", "--http": "127.0.0.1:0", flag: sidecar.address}
    status, _, err = tokenside(
        "serve", folders.SMOLLM, *(x for pair in listeners.items() for x in pair)
    )
    assert status == 1
    assert f"cannot listen on {sidecar.address} ({flag}): it is in use" in err


def test_a_file_in_place_of_the_socket_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("mine")
    _, _, err = tokenside(
        "serve", folders.SMOLLM, "--grpc", f"unix:{tmp_path}/notes", "--http", "off"
    )
    assert "not a socket" in err
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_life_from_stale_socket_to_sigterm(tmp_path, threads):
    path = tmp_path / "render.sock"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    flags = ("--grpc", f"unix:{path}", "--socket-mode", "600", "--drain-delay", "2")
    sidecar = Sidecar(*TRUSTING, *flags, "--tensor-parallel-size", "8", "--enable-sleep-mode")
    try:
        assert wait_for(sidecar.health) == 503
        assert grpc_health(sidecar.client) == "NOT_SERVING"
        assert http_call(sidecar.port, "/live")[0] == 200
        with pytest.raises(CallError, match=r"UNAVAILABLE.*starting"):
            sidecar.client.chat(chat("Hi"))
        sidecar.wait_ready()
        assert (
            sidecar.log.count("no effect on rendering: --enable-sleep-mode --tensor-parallel-size")
            == 1
        )
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert "in use" in tokenside("serve", "model", "--grpc", f"unix:{path}", "--http", "off")[2]

        family, client = sidecar.processes(), RenderClient(f"unix:{path}")
        for process in family:  # As a service manager sends it.
            process.send_signal(signal.SIGTERM)
        wait_for(lambda: sidecar.health() == 503)
        assert grpc_health(client) == "NOT_SERVING"
        assert client.chat(chat("Still served")).token_ids
        with Paused(sidecar, threads) as paused:
            over_http = threads.submit(sidecar.post, ROUTE, chat("Hi"))
            queued(sidecar, 1)
            uploading = socket.create_connection(("127.0.0.1", sidecar.port), timeout=10)
            head = f"POST {ROUTE} HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
            uploading.sendall(f"{head}Content-Length: 2\r\n\r\n{{".encode())
            wait_for(lambda: sidecar.health() is None, what="the listener's closing")
            uploading.sendall(b"}")
        with uploading:
            assert uploading.recv(100).startswith(b"HTTP/1.1 400")
        assert paused.held.result().token_ids
        assert over_http.result()[0] == 200
        assert sidecar.popen.wait(20) == 0
        assert not path.exists()
        assert not any(process.is_running() for process in family[1:])
    finally:
        sidecar.stop()


def test_sigterm_while_loading_ends_it_cleanly():
    sidecar = Sidecar(folders.SMOLLM, "--drain-delay", "600")
    try:
        wait_for(sidecar.health)
        family = sidecar.processes()
        sidecar.popen.terminate()
        assert sidecar.popen.wait(20) == 0
        assert not any(process.is_running() for process in family[1:])
    finally:
        sidecar.stop()


def test_the_parents_death_ends_the_sidecar(started, threads):
    """Last, since it takes the shared sidecar with it."""
    call = threads.submit(started.client.chat, ENDLESS)
    worker = busy_worker(started)
    os.kill(worker.ppid(), signal.SIGKILL)
    assert started.popen.wait(20) == 1
    assert call.exception().code == grpc.StatusCode.UNAVAILABLE
    assert "ended with status -9" in started.log
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
