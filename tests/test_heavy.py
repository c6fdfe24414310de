"""Costly and heavy requests, on two workers with the default limits."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tokenside.client import CallError, RenderClient
from tokenside.v1 import render_pb2 as pb

from .support import folders
from .support.bodies import chat, image, look, picture
from .support.busy import ENDLESS, slow
from .support.costly import costly_requests, flat, long_text
from .support.media_host import MediaHost
from .support.memory import watch_peak
from .support.processes import Sidecar, http_call, wait_for
from .support.setups import LOOPBACK

TENSORS = {"media_payload": "MEDIA_PAYLOAD_TENSORS"}
ENVIRONMENT = {
    # As Kubernetes sets them beside Services named vllm and vllm-dp-master.
    "VLLM_PORT": "tcp://10.0.0.1:8000",
    "VLLM_DP_MASTER_PORT": "tcp://10.0.0.2:8000",
    "VLLM_MAX_IMAGE_PIXELS": "170000000",
}


@pytest.fixture(scope="module")
def sidecar():
    flags = "--workers 2 --media-timeout 2 --render-timeout 20 --trust-request-chat-template"
    with Sidecar(folders.model("qwen2.5-vl"), *flags.split(), *LOOPBACK, env=ENVIRONMENT) as server:
        yield server


@pytest.fixture
def threads(sidecar):
    with ThreadPoolExecutor(16) as pool:
        yield pool
    wait_for(lambda: sidecar.metrics()["tokenside_workers"] == 2)


def restarts(sidecar, reason):
    return sidecar.metrics()["tokenside_worker_restarts_total", reason]


def begin(sidecar, body):
    """A call that can be cancelled."""
    request = pb.RenderChatRequest(openai_json=json.dumps(body).encode()).SerializeToString()
    return sidecar.client.channel.unary_unary("/tokenside.v1.RenderService/RenderChat").future(
        request
    )


def wait_until_busy(sidecar, count):
    before = {worker: worker.cpu_times().user for worker in sidecar.workers()}
    wait_for(
        lambda: sum(one.cpu_times().user > then + 0.2 for one, then in before.items()) == count
    )


def test_costly_requests_are_refused_in_little_memory(sidecar):
    for name, request in costly_requests().items():
        peak_mib = watch_peak(*(process.pid for process in sidecar.processes()))
        with pytest.raises((CallError, grpc.RpcError), match=f"(?s)INVALID_ARG.*({request.words})"):
            request.send(sidecar.client)
        assert peak_mib() < 300, name
    peak_mib = watch_peak(*(process.pid for process in sidecar.processes()))
    with pytest.raises(CallError, match="--max-decoded-pixels"):
        sidecar.client.chat(look(flat(13_000, "P", "gif")))
    assert peak_mib() < 300


def test_what_users_really_send_is_within_the_limits(sidecar):
    client, schema = sidecar.client, {"type": "object", "description": "a" * 10_000}
    settings = {"structured_outputs": {"json": schema}, "logit_bias": {"5": 1}}
    assert len(client.completion({"prompt": ["Hi"] * 1024} | settings)) == 1024
    assert len(client.completion({"prompt": [[5] * 4096] * 256})) == 256
    numbers = chat("1,[{" * 1_000_000, truncate_prompt_tokens=99)  # In a string they are no values.
    assert len(client.chat(numbers).token_ids) == 99
    assert client.chat(look(picture((4000, 3000))), **TENSORS).features[0].tensors


def test_a_file_that_is_named_many_times_counts_each_time(sidecar):
    part = image(picture() + bytes(20 << 20), uuid="large")
    sidecar.client.chat(chat([part]))
    peak_mib = watch_peak(*[worker.pid for worker in sidecar.workers()])
    with pytest.raises(CallError, match="--max-reply-mb"):
        body = chat([part | {"image_url": None}] * 500)
        sidecar.client.chat(body, media_payload="MEDIA_PAYLOAD_SOURCE")
    assert peak_mib() < 200


def test_vllms_variable_sets_the_pixel_limit(sidecar):
    with pytest.raises(CallError, match="maximum of 170000000 pixels"):
        sidecar.client.chat(look(flat(13_100, "1", "png")))


HEAVY = {
    "tensors": lambda client, n: client.chat(look(picture((1700, 1700), seed=n)), **TENSORS),
    "a batch with tensors": lambda client, n: client.batch(
        [look(picture((1700, 1700), seed=99 + n))], **TENSORS
    ),
    "an image to decode": lambda client, n: client.chat(look(flat(6000 + n, "P", "gif"))),
    "text to truncate": lambda client, n: client.completion(
        {"prompt": f"{n}" + "a" * 1_500_000, "truncate_prompt_tokens": 9}
    ),
    "offsets": lambda client, n: client.completion(
        {"prompt": f"{n}" + long_text(300_000), "return_token_offsets": True}
    ),
}


@pytest.mark.parametrize("kind", HEAVY)
def test_short_text_passes_heavy_work(sidecar, threads, kind):
    before = sidecar.metrics()["tokenside_deferred_total"]
    for worker in (workers := sidecar.workers()):
        worker.suspend()
    heavy = [threads.submit(HEAVY[kind], sidecar.client, number) for number in range(6)]
    wait_for(lambda: sidecar.metrics()["tokenside_queue_depth"] == 4)
    short = threads.submit(sidecar.client.chat, chat("Hi"))
    wait_for(lambda: sidecar.metrics()["tokenside_queue_depth"] == 5)
    for worker in workers:
        worker.resume()
    assert short.result().token_ids
    assert sum(call.done() for call in heavy) < 4
    assert all(call.result() for call in heavy)
    assert sidecar.metrics()["tokenside_deferred_total"] > before


def test_a_request_that_proves_heavy_after_its_download_is_not_fetched_again(sidecar):
    with MediaHost() as host:
        assert sidecar.client.chat(look(host.url(picture())), **TENSORS).features[0].tensors
        assert len(host.hits) == 1


def test_heavy_requests_that_download_share_one_worker(sidecar, threads):
    with MediaHost() as host:
        bodies = [look(host.url(picture(), delay=60), user="x" * (9 << 20)) for _ in range(4)]
        calls = [threads.submit(sidecar.client.chat, body) for body in bodies]
        wait_for(lambda: len(host.hits) == 4)
        ports = [{one.raddr.port for one in w.net_connections("tcp")} for w in sidecar.workers()]
        host.release.set()
        assert all(call.result().features for call in calls)
    assert sum(host.server_port in some for some in ports) == 1


def test_unforeseen_work_gives_way_to_text_and_ends_once_its_callers_have_left(sidecar, threads):
    endless = [begin(sidecar, ENDLESS) for _ in range(2)]
    wait_until_busy(sidecar, 2)
    assert sidecar.client.chat(chat("Hi")).token_ids
    assert (restarts(sidecar, "heavy"), endless[0].done(), endless[1].done()) == (1, False, False)
    for call in endless:
        call.cancel()
    assert sidecar.client.chat(look(picture()), **TENSORS).features
    assert (restarts(sidecar, "abandoned"), restarts(sidecar, "timeout")) == (1, 0)


def test_one_slow_render_refuses_no_later_call(sidecar, threads):
    sidecar.client.chat(slow(1000))
    with RenderClient(sidecar.address, timeout=2) as client:
        assert all(threads.map(lambda _: client.chat(chat("Hi")).token_ids, range(200)))


def test_a_host_is_not_blamed_while_its_worker_is_held_up(sidecar, threads):
    with MediaHost() as host:
        call = threads.submit(sidecar.client.chat, look(host.url(picture(), delay=60)))
        wait_for(lambda: host.hits)
        for worker in (workers := sidecar.workers()):
            worker.suspend()
        with pytest.raises(TimeoutError):
            call.result(2.5)
        for worker in workers:
            worker.resume()
        assert not call.done()
        host.release.set()
        assert call.result().features


def test_downloads_do_not_restart_a_batchs_time():
    hasty = Sidecar(folders.model("qwen2.5-vl"), "--render-timeout", "2", *LOOPBACK)
    with hasty, MediaHost() as host, pytest.raises(CallError) as caught:
        hasty.client.batch([look(host.url(picture(), delay=0.1)) for _ in range(40)])
    assert caught.value.reason == "RENDER_TIMEOUT"
    assert len(host.hits) < 25


def test_health_fails_while_no_worker_can_be_started(sidecar, threads):
    workers = sidecar.workers()
    parent = workers[0].parent()
    parent.send_signal(signal.SIGSTOP)
    for worker in workers:
        worker.kill()
    wait_for(lambda: not sidecar.metrics()["tokenside_workers"])
    with pytest.raises(CallError, match=r"UNAVAILABLE.*No worker"):
        sidecar.client.chat(chat("Hi"))
    assert (sidecar.health(), http_call(sidecar.port, "/live")[0]) == (503, 200)
    parent.resume()
    wait_for(lambda: sidecar.health() == 200)
    assert sidecar.client.chat(chat("Hi")).token_ids
