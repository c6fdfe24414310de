"""A gateway before two generation replicas: their health, `Abort`, a death, and one trace."""

import asyncio
import json
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tokenside.client import AsyncGenerationClient, CallError, GenerationClient, RenderClient
from tokenside.v1.generation_pb2 import GenerateRequest

from .support.bodies import chat
from .support.collector import Collector
from .support.engines import ONE_THREAD, Generator, ids_of
from .support.folders import SMOLLM
from .support.official_clients import anthropic_client, ask_for
from .support.processes import BIN, Process, Sidecar, free_port, http_call, wait_for

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:deprecated")]
ENDLESS = {"model": SMOLLM, "max_tokens": 4000, "logit_bias": {"2": -100}}
SHORT = {"model": SMOLLM, "max_tokens": 2, "temperature": 0}
KEY = {"Authorization": "Bearer none"}


@pytest.fixture(scope="module")
def fleet():
    """The second replica is held in its loading until the first test lets it go on."""
    collector, port = Collector(), free_port()
    traces = "--otlp-traces-endpoint", f"http://127.0.0.1:{collector.port}"
    env = ONE_THREAD | {"OTEL_BSP_SCHEDULE_DELAY": "50"}
    flags = (*traces, "--max-connection-age", "2", "--chunk-min", "2", "--chunk-max", "2")
    replicas = [Generator(SMOLLM, *flags, env=env) for _ in range(2)]
    sidecar = Sidecar(SMOLLM, *traces, env=env)
    pool = "ipv4:" + ",".join(one.address for one in replicas)
    backends = "--render", sidecar.address, "--generate", pool, "--api-key", "none"
    command = [BIN / "tokenside", "gateway", *backends, *traces, "--http", f"127.0.0.1:{port}"]
    gateway = Process(command, port, env)
    try:
        held = wait_for(replicas[1].cores, 300)[0]
        held.suspend()
        for server in (replicas[0], sidecar, gateway):
            server.wait_ready()
        yield SimpleNamespace(
            gateway=gateway, replicas=replicas, pool=pool, held=held, spans=collector.spans
        )
    finally:
        for server in (gateway, sidecar, *replicas):
            server.stop()
        collector.server.stop(0)


def answered(replica, method):
    return replica.metrics()["tokenside_requests_total", "OK", method]


def test_a_replica_gets_no_call_while_it_loads_and_its_share_after(fleet):
    def ask_both_ways():
        assert ask_for(fleet.gateway, "completion", SHORT | {"prompt": "Hi"}).choices[0].text
        assert ids_of(client.generate(GenerateRequest(prompt={"token_ids": [9]}), max_tokens=1))
        assert fleet.gateway.health() == 200
        return [answered(second, method) for method in ("Respond", "Generate")]

    second = fleet.replicas[1]
    with GenerationClient(fleet.pool) as client:
        assert [ask_both_ways() for _ in range(10)] == [[0, 0]] * 10
        assert second.health() == 503
        assert not [key for key in second.metrics() if "UNAVAILABLE" in key]
        fleet.held.resume()
        second.wait_ready()
        wait_for(lambda: min(ask_both_ways()) >= 3, 90)


def test_abort_finds_the_replica(fleet):
    async def abort_from_asyncio(request_id):
        async with AsyncGenerationClient(fleet.pool) as other:
            await other.abort(request_id)

    with GenerationClient(fleet.pool) as client:
        for number, replica in enumerate(fleet.replicas * 2):
            request = GenerateRequest(prompt={"token_ids": [9]}, request_id=f"call {number}")
            replies = replica.client.generate(request, max_tokens=4000, logit_bias={2: -100})
            next(replies)
            if number < 2:
                client.abort(request.request_id)
            else:
                asyncio.run(abort_from_asyncio(request.request_id))
            assert list(replies)[-1].choices[0].finish_reason == "abort"
        with pytest.raises(CallError, match="NOT_FOUND"):
            client.abort("no such call")


@pytest.mark.parametrize("given_in", ["header", "body", "neither"])
def test_one_request_is_one_trace_with_one_id(fleet, given_in):
    trace, own = secrets.token_hex(16), f"mine-{given_in}"
    headers = KEY | {"traceparent": f"00-{trace}-{'1' * 16}-01"}
    headers |= {"X-Request-Id": own} if given_in == "header" else {}
    body = SHORT | chat("Hi") | ({"request_id": own} if given_in == "body" else {})
    _, reply, reply_headers = http_call(fleet.gateway.port, "/v1/chat/completions", body, headers)
    request_id = reply_headers["X-Request-Id"]
    assert (request_id == own) == (given_in != "neither")
    assert json.loads(reply)["id"] == f"chatcmpl-{request_id}"

    def spans():
        return {span.name: span for span in fleet.spans if span.trace_id.hex() == trace}

    parents = {"RenderChat": "/v1/chat/completions", "Respond": "/v1/chat/completions"}
    parents["llm_request"] = "Respond"
    wait_for(lambda: spans().keys() >= {*parents, *parents.values()})
    for name, parent in parents.items():
        assert spans()[name].parent_span_id == spans()[parent].span_id
    for name in ("/v1/chat/completions", *parents):
        assert any(request_id in one.value.string_value for one in spans()[name].attributes), name


def test_what_the_flags_decide(fleet):
    body = SHORT | chat("Tell a story. " * 50, max_tokens=5)
    # In whichever order the replicas are called, one of the two gets the prompt twice.
    usages = [ask_for(fleet.gateway, "chat", body).usage for _ in range(3)]
    assert max(usage.prompt_tokens_details.cached_tokens for usage in usages) >= 128
    chunks = ask_for(fleet.gateway, "chat", body | {"stream": True, "return_token_ids": True})
    sizes = [len(chunk.choices[0].model_extra.get("token_ids") or ()) for chunk in chunks]
    assert (sum(sizes), len(sizes) <= 4) == (
        5,
        True,
    )  # The role, one token, and then two at a time.

    asked = {"model": SMOLLM, **chat("Hi")}
    assert anthropic_client(fleet.gateway).messages.count_tokens(**asked).input_tokens
    status, reply = fleet.gateway.post("/v1/messages", asked, {"x-api-key": "wrong"})
    assert (status, reply["error"]["type"]) == (401, "authentication_error")


def test_a_frozen_replica_is_left_out(fleet):
    frozen = fleet.replicas[0].processes()[0]
    frozen.suspend()
    try:
        for _ in range(4):  # One of these waits until the pings have found it.
            assert ask_for(fleet.gateway, "chat", SHORT | chat("Hi"), timeout=60).choices
    finally:
        frozen.resume()
    before = answered(fleet.replicas[0], "Respond")
    body = SHORT | chat("Hi")
    wait_for(
        lambda: (
            ask_for(fleet.gateway, "chat", body)
            and answered(fleet.replicas[0], "Respond") > before + 1
        )
    )


def test_the_last_replica_serves_while_it_drains_and_a_watch_does_not_hold_it():
    with Sidecar(SMOLLM, "--drain-delay", "3", "--drain-timeout", "60") as sidecar:
        watch = HealthStub(sidecar.client.channel).Watch(HealthCheckRequest())
        with RenderClient(f"ipv4:{sidecar.address}") as client:
            assert client.tokenize("Hi")
            assert next(watch).status == HealthCheckResponse.SERVING
            sidecar.popen.terminate()
            assert next(watch).status == HealthCheckResponse.NOT_SERVING
            wait_for(lambda: client.best_channel() is client.channel, 2)
            assert client.tokenize("Hi")
        assert sidecar.popen.wait(30) == 0


def test_a_killed_replica_fails_only_the_calls_that_it_had_begun_to_answer(fleet):
    """Last, since it ends a replica."""
    stopping, doomed = threading.Event(), fleet.replicas[0]

    def short_calls():
        """Whole replies, of which the client has seen nothing until they end."""
        count = 0
        while not stopping.is_set():
            assert ask_for(fleet.gateway, "chat", SHORT | chat("Hi", max_tokens=8)).choices
            count += 1
        return count

    def read_on(stream):
        try:
            for _ in stream:
                if stopping.is_set():
                    stream.close()
                    return "went on"
        except openai.APIError as error:
            return error.body["code"]

    streams = []
    while not all(one.client.model_info().open_calls for one in fleet.replicas):
        body = ENDLESS | {"prompt": "Hi", "stream": True}
        streams.append(ask_for(fleet.gateway, "completion", body))
    lost = doomed.client.model_info().open_calls
    with ThreadPoolExecutor(len(streams) + 4) as threads:
        readers = [threads.submit(read_on, stream) for stream in streams]
        callers = [threads.submit(short_calls) for _ in range(4)]
        try:
            wait_for(lambda: doomed.client.model_info().open_calls > lost)
            for process in doomed.processes():
                process.kill()
            before = answered(fleet.replicas[1], "Respond")
            wait_for(lambda: answered(fleet.replicas[1], "Respond") > before + 8, 120)
            assert fleet.gateway.health() == 200
        finally:
            stopping.set()
        assert all(caller.result() for caller in callers)
        assert {reader.result() for reader in readers} == {503, "went on"}
    counts = fleet.gateway.metrics()
    assert counts["tokenside_requests_total", "UNAVAILABLE", "/v1/completions"] == lost
    assert counts["tokenside_requests_total", "UNAVAILABLE", "/v1/chat/completions"] == 0
    with GenerationClient(fleet.pool) as client:
        assert all(client.model_info().loaded for _ in range(10))
