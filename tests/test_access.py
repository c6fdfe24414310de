"""Mutual TLS, API keys, the admin listener, connections, logs and traces, on one locked sidecar."""

import http.client
import json
import socket
import ssl
import time
from contextlib import suppress

import grpc
import pytest

from tokenside.client import CallError, RenderClient

from .support import folders
from .support.bodies import chat
from .support.certificates import make_certificates
from .support.collector import Collector
from .support.processes import Sidecar, free_port, http_call, tokenside, wait_for
from .support.setups import on

ROUTE = "/v1/chat/completions/render"
KEY = {"Authorization": "Bearer second"}


class Locked(Sidecar):
    def __init__(self, folder, collector):
        self.folder, admin = folder, free_port()
        # The command line and the environment win over the file.
        config = {"ssl-certfile": f"{folder}/server.pem", "ssl_ca_certs": f"{folder}/ca.pem"}
        config |= {"ssl-keyfile": "/overruled", "api-key": ["firs"], "enable-ssl-refresh": True}
        (folder / "engine.yaml").write_text(json.dumps(config))
        flags = f"""
            --config {folder}/engine.yaml --ssl_keyfile {folder}/server.key --access-log
            --admin 127.0.0.1:{admin} --max-connection-age 1
            --otlp-traces-endpoint http://127.0.0.1:{collector.port} --trust-request-chat-template
        """
        env = {
            "TOKENSIDE_API_KEY": "first,second",
            "TOKENSIDE_LOG_FORMAT": "json",
            "TOKENSIDE_PORT": "tcp://tokenside.invalid:50051",  # As Kubernetes would set it.
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }
        super().__init__(folders.SMOLLM, *flags.split(), env=env)
        self.probe_port = admin

    def connect(self, certified=True, **how):
        names = ["ca.pem", "client.key", "client.pem"][: 3 if certified else 1]
        tls = grpc.ssl_channel_credentials(*((self.folder / name).read_bytes() for name in names))
        return RenderClient(self.address, credentials=tls, **how)

    def tls(self, certified=True):
        context = ssl.create_default_context(cafile=self.folder / "ca.pem")
        if certified:
            context.load_cert_chain(self.folder / "client.pem", self.folder / "client.key")
        return context


@pytest.fixture(scope="module")
def collector():
    collector = Collector()
    yield collector
    collector.server.stop(0)


@pytest.fixture(scope="module")
def locked(tmp_path_factory, collector):
    with Locked(make_certificates(tmp_path_factory.mktemp("tls")), collector) as sidecar:
        yield sidecar


def test_a_certificate_and_a_key_open_both_doors(locked):
    with locked.connect(api_key="first") as client:
        ids = client.chat(chat("Hi")).token_ids
    _, reply, _ = http_call(locked.port, ROUTE, chat("Hi"), KEY, locked.tls())
    assert json.loads(reply)["token_ids"] == ids
    tls = ["--tls-ca", "ca.pem", "--tls-cert", "client.pem", "--tls-key", "client.key"]
    tls[1::2] = [locked.folder / name for name in tls[1::2]]
    flags = ["--server", locked.address, "--api-key", "first", "--json", *tls]
    _, out, _ = tokenside("render", *flags, stdin=json.dumps(chat("Hi")).encode())
    assert json.loads(out)["token_ids"] == ids


def test_a_large_reply_passes_through_tls(locked):
    body = {"prompt": [[1000] * 4000] * 200}
    _, reply, _ = http_call(locked.port, "/v1/completions/render", body, KEY, locked.tls())
    assert [one["token_ids"] for one in json.loads(reply)] == body["prompt"]


@pytest.mark.parametrize("key", [None, "firs", "first,second"])
def test_a_wrong_key_is_refused(locked, key):
    with locked.connect(api_key=key) as client:
        for call in (client.model_info, lambda: client.chat(chat("Hi"))):
            with pytest.raises(CallError, match="UNAUTHENTICATED"):
                call()
    headers = {"Authorization": f"Bearer {key}é"} if key else {}
    for path, body in ((ROUTE, chat("Hi")), ("/v1/models", None)):
        assert http_call(locked.port, path, body, headers, locked.tls())[0] == 401


def test_plain_text_and_a_missing_certificate_are_refused(locked):
    for client in (
        locked.connect(False, api_key="first"),
        RenderClient(locked.address, api_key="first"),
    ):
        with client, pytest.raises(CallError, match="UNAVAILABLE"):
            client.chat(chat("Hi"))
    for context in (locked.tls(False), None):
        with pytest.raises((OSError, http.client.HTTPException)):
            http_call(locked.port, ROUTE, chat("Hi"), KEY, context)


def test_the_admin_listener_has_probes_and_nothing_else(locked):
    for path in ("/health", "/live", "/metrics"):
        assert http_call(locked.probe_port, path)[0] == 200
    for path, body in ((ROUTE, chat("Hi")), ("/v1/models", None)):
        assert http_call(locked.probe_port, path, body, KEY)[0] == 404


def test_old_connections_are_asked_to_go(locked):
    connection = http.client.HTTPSConnection("localhost", locked.port, context=locked.tls())

    def closing():
        connection.request("GET", "/v1/models", headers=KEY)
        reply = connection.getresponse()
        reply.read()
        return reply.will_close

    assert not closing()
    wait_for(closing, 10)
    states = []
    with locked.connect(api_key="first") as client:
        client.model_info()
        client.channel.subscribe(states.append)
        wait_for(lambda: client.model_info() and len(set(states)) > 1, 10)
        client.channel.unsubscribe(states.append)


def test_logs_are_json_with_request_ids_and_without_prompts(locked):
    rejecting = "{{ raise_exception(messages[0].content) }}"
    with locked.connect(api_key="first", metadata={"x-request-id": "trace-me"}) as client:
        client.chat(chat("a secret"))
        for body in (chat("a secret", chat_template=rejecting), chat("Hi", model="a secret")):
            with pytest.raises(CallError, match="a secret"):
                client.chat(body)
    _, _, headers = http_call(
        locked.port, ROUTE, chat("Hi"), KEY | {"X-Request-Id": "a b\tc"}, locked.tls()
    )
    lines = [json.loads(line) for line in locked.log.splitlines() if line.startswith("{")]
    codes = [line["code"] for line in lines if line.get("request_id") == "trace-me"]
    assert codes == ["OK", "INVALID_ARGUMENT", "NOT_FOUND"]
    assert lines[-1]["request_id"] == headers["X-Request-Id"] != "a b\tc"
    assert "a secret" not in locked.log
    assert "second" not in locked.log


def test_traces_continue_the_callers(locked, collector):
    by_grpc, by_http, parent = "1" * 32, "2" * 32, "3" * 16
    with locked.connect(
        api_key="first", metadata={"traceparent": f"00-{by_grpc}-{parent}-01"}
    ) as client:
        size = len(client.chat(chat("Hi")).token_ids)
    headers = KEY | {"Traceparent": f"00-{by_http}-{parent}-01"}
    http_call(locked.port, ROUTE, chat("Hi"), headers, locked.tls())
    for trace, name in ((by_grpc, "RenderChat"), (by_http, ROUTE)):
        (span,) = wait_for(lambda t=trace: [s for s in collector.spans if s.trace_id.hex() == t])
        assert (span.name, span.parent_span_id.hex()) == (name, parent)
        assert {a.key: a.value.int_value for a in span.attributes}["tokenside.tokens"] == size


def test_what_a_native_library_writes_stays_out_of_the_log(locked):
    schema = {"type": "json_schema", "json_schema": {"$ref": "x\x1b[31m\nforged"}}
    body = chat("Hi", response_format={"type": "structural_tag", "format": schema})
    http_call(locked.port, ROUTE, body, KEY, locked.tls())
    wait_for(lambda: "A library wrote text" in locked.log)
    assert "forged" not in locked.log
    assert all(map(json.loads, locked.log.splitlines()))


def test_new_certificates_are_taken_up_and_broken_ones_are_not(locked):
    def both_doors(context, client):
        with client:
            assert client.chat(chat("Hi")).token_ids
        assert http_call(locked.port, ROUTE, chat("Hi"), KEY, context)[0] == 200

    old = locked.tls(), locked.connect(api_key="first")
    (locked.folder / "server.key").write_text("half a key")
    wait_for(lambda: "the old stay" in locked.log)
    both_doors(locked.tls(), locked.connect(api_key="first"))
    make_certificates(locked.folder)
    loads = locked.log.count("Loaded the new TLS files")
    with suppress(AssertionError):  # It may have seen the last file already.
        wait_for(lambda: locked.log.count("Loaded the new TLS files") > loads, 3)
    both_doors(locked.tls(), locked.connect(api_key="first"))
    with pytest.raises(CallError, match="UNAVAILABLE"):
        both_doors(*old)


@on("qwen2.5")
def test_metrics(pair):
    body, before = chat("Count me. " * 500, "How many?"), pair.sidecar.metrics()
    size = sum(len(pair.client.chat(body).token_ids) for _ in range(2))
    pair.sidecar.post(ROUTE, chat("Hi", model="other"))
    grown = {key: value - before[key] for key, value in pair.sidecar.metrics().items()}
    assert grown["tokenside_requests_total", "OK", "RenderChat"] == 2
    assert grown["tokenside_requests_total", "NOT_FOUND", ROUTE] == 1
    assert grown["tokenside_tokens_total",] == size
    assert grown["tokenside_cache_lookups_total", "segments", "hit"] > 0
    for stage in ("queue", "parse", "tokenize", "worker"):
        assert grown["tokenside_stage_seconds_count", stage] >= 2


@on("qwen2.5")
def test_an_idle_client_may_ping(pair):
    """gRPC's default hangs up at the third idle ping within five minutes, so no need to wait."""
    host, port = pair.sidecar.address.split(":")
    settings, ping = bytes.fromhex("000000040000000000"), bytes.fromhex("000008060000000000")
    with socket.create_connection((host, int(port)), timeout=10) as connection:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + settings)
        frames = connection.makefile("rb")
        for number in range(8):
            connection.sendall(ping + bytes([number]) * 8)
            payload = None
            while payload != bytes([number]) * 8:
                head = frames.read(9)
                assert head[3] != 7, "the server sent GOAWAY"
                payload = frames.read(int.from_bytes(head[:3]))
            time.sleep(0.05)
