"""A real Envoy with the processor alone, in front of a server that echoes each body."""

import json
import socket
from types import SimpleNamespace

import pytest

from tokenside.core.routes import INPUT_TOKENS_PATH, PATH_OF_API

from .support.bodies import chat, look, picture, prose
from .support.engines import together
from .support.envoy import MODES, Envoy
from .support.folders import SMOLVLM
from .support.gateways import forwarding, up
from .support.processes import free_port, http_call, wait_for
from .support.questions import question
from .support.stock import Stock
from .support.tap import Tap

pytestmark = pytest.mark.families
CHAT, COUNT = PATH_OF_API["chat"], "x-tokenside-prompt-tokens"


@pytest.fixture(scope="module")
def rig():
    processor, tap = f"127.0.0.1:{free_port()}", Tap()
    ours = up(SMOLVLM, "--ext-proc", processor, "--max-body-mb", "8", "--sidecar-timeout", "60")
    with together(ours, tap, Stock(SMOLVLM)) as (_, _, stock):
        yield SimpleNamespace(ours=ours, tap=tap, stock=stock, processor=processor)


@pytest.fixture(scope="module", params=MODES)
def envoy(request, rig):
    with Envoy(rig.processor, rig.tap.port, request.param) as server:
        yield server


def stocks_count(rig, api, body):
    status, reply = rig.stock.post(f"{PATH_OF_API[api]}/render", body | {"mm_payload": "none"})
    assert status == 200, reply
    return sum(len(one["token_ids"]) for one in (reply if api == "completion" else [reply]))


def test_each_api_is_counted_and_no_byte_changes(rig, envoy):
    bodies = [(api, question(api, 5, model=SMOLVLM)) for api in PATH_OF_API]
    bodies.append(("completion", {"prompt": ["One", "Two, three"]}))
    bodies.append(("chat", look(picture((700, 900), kind="bmp"))))  # Over Envoy's usual 1 MiB.
    with forwarding(rig.ours, "only_counted"):
        for api, body in bodies:
            sent = json.dumps(body, indent=1).encode()
            assert http_call(envoy.port, PATH_OF_API[api], sent, {COUNT: "9000"})[:2] == (200, sent)
            headers = rig.tap.seen[-1].headers
            assert (headers[COUNT], "x-long" in headers) == (
                str(stocks_count(rig, api, body)),
                False,
            )


def test_a_long_prompt_takes_another_route_even_past_the_context(rig, envoy):
    body = chat(prose()[:60_000])
    assert envoy.post(CHAT, body)[0] == 200
    headers = rig.tap.seen[-1].headers
    assert (headers[COUNT], headers["x-long"]) == (
        str(rig.stock.post("/tokenize", body)[1]["count"]),
        "yes",
    )


def test_a_client_cannot_forge_a_count(rig, envoy):
    forged = chat("Hi", kv_transfer_params={"prompt_token_ids": [1]})
    assert envoy.post(CHAT, forged)[1] == chat("Hi", kv_transfer_params={})
    assert rig.tap.seen[-1].headers[COUNT] == str(stocks_count(rig, "chat", chat("Hi")))
    for path, body in (
        ("/v1/models", None),
        ("/v1/embeddings", b'{"input": "Hi"}'),
        ("/v1/messages/count_tokens", b"{}"),
        ("/v1/responses/resp_a", None),
        *((CHAT, wrong) for wrong in (b"", b"{", b'{"messages": 5}')),
    ):
        assert http_call(envoy.port, path, body, {COUNT: "9000"})[:2] == (200, body or b"")
        assert rig.tap.seen[-1].headers.keys().isdisjoint({COUNT, "x-long"})


def test_a_body_in_chunks_and_with_trailers(rig, envoy):
    first, second = b'{"messages": [{"role": "user",', b' "content": "Hi"}]}'
    head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
    prefix = "route_config:"
    trailers = {prefix: f"http_protocol_options: {{enable_trailers: true}}\n{' ' * 16}{prefix}"}
    with (
        Envoy(rig.processor, rig.tap.port, envoy.mode, trailers) as own,
        socket.create_connection(("127.0.0.1", own.port), 30) as client,
    ):
        client.sendall(
            head + b"".join(b"%x\r\n%s\r\n" % (len(one), one) for one in (first, second))
        )
        client.sendall(b"0\r\nx-last: a\r\n\r\n")
        assert client.recv(1000).startswith(b"HTTP/1.1 200")
    seen = rig.tap.seen[-1]
    assert seen.body == first + second
    assert seen.headers[COUNT] == str(stocks_count(rig, "chat", chat("Hi")))


def test_the_rate_limit_counts_tokens(rig, envoy):
    three_and_a_bit = str(3 * stocks_count(rig, "chat", chat("Hi")) + 1)
    bucket = {"10000000,": f"{three_and_a_bit},", "60s": "3600s"}
    with Envoy(rig.processor, rig.tap.port, envoy.mode, bucket) as limited:
        statuses = [http_call(limited.port, CHAT, chat("Hi"))[0] for _ in range(4)]
        assert statuses == [200, 200, 200, 429]
        assert http_call(limited.port, "/v1/models")[0] == 200
        assert "Invalid hits_addend" not in limited.log


def test_responses_come_back_whole_if_envoy_sends_them_here_too(rig, envoy):
    modes = dict.fromkeys(("response_header_mode", "response_trailer_mode"), "SEND")
    sent = json.dumps(chat(prose())).encode()
    with Envoy(
        rig.processor, rig.tap.port, envoy.mode, response_body_mode=envoy.mode, **modes
    ) as own:
        assert http_call(own.port, CHAT, sent)[:2] == (200, sent)


def test_a_body_past_the_limit_is_refused_and_the_next_works(rig, envoy):
    status, reply = envoy.post(CHAT, b"1", {"Content-Encoding": "br"})
    assert (status, "gzip" in reply["error"]["message"]) == (400, True)
    with Envoy(rig.processor, rig.tap.port, envoy.mode, {"133169152": str(7 << 20)}) as matching:
        assert http_call(matching.port, CHAT, chat("a" * (9 << 20)))[0] == 413
    assert envoy.post(CHAT, chat("Hi"))[0] == 200
    wait_for(lambda: rig.ours.metrics()["tokenside_queue_bytes"] == 0)


@pytest.mark.parametrize("mode", ["STREAMED", "NONE"])
def test_a_mode_that_would_hide_some_of_the_body_is_refused(rig, mode):
    with Envoy(rig.processor, rig.tap.port, mode) as envoy:
        status, reply = envoy.post(CHAT, chat("Hi"))
        assert http_call(envoy.port, "/v1/models")[0] == 200
    assert (status, "FULL_DUPLEX_STREAMED" in reply["error"]["message"]) == (500, True)


def test_up_starts_no_generation_service_and_counts_over_http_too(rig):
    (child,) = rig.ours.processes()[0].children()
    assert "serve" in child.cmdline()
    body = question("responses", 1, model=SMOLVLM)
    count = rig.ours.post(INPUT_TOKENS_PATH, body)[1]["input_tokens"]
    assert count == stocks_count(rig, "responses", body)
    assert rig.ours.post(CHAT, chat("Hi"))[0] == 404
