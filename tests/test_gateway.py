"""`tokenside up` beside stock `vllm serve`, through OpenAI's and Anthropic's own clients."""

import json
import signal

import anthropic
import openai
import pytest

from tokenside.client import GenerationClient, RenderClient
from tokenside.core.routes import (
    API_OF_PATH,
    FINGERPRINT_PATH,
    INPUT_TOKENS_PATH,
    PATH_OF_API,
    SIDECAR_ROUTES,
)
from tokenside.providers.upstream.version import at_least

from .support.bodies import chat
from .support.engines import stock_engine, together
from .support.fields import FIELDS, REFUSED, setting
from .support.folders import SMOLLM
from .support.gateways import address_of, forwarding, gateway, up
from .support.official_clients import anthropic_client, ask_for, outcome, same_outcome
from .support.official_clients import openai_client as client
from .support.processes import BIN, Process, free_port, http_call, tokenside, wait_for
from .support.questions import BODIES, QUESTION, question, whole_and_streamed
from .support.setups import HERMES

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:deprecated")]
TEXT_FLAGS = (
    *HERMES,
    *("--dtype", "float32", "--enforce-eager", "--no-enable-prompt-tokens-details"),
    "--enable-tokenizer-info-endpoint",
    *("--allowed-origins", '["https://app.test"]', "--allowed-methods", '["POST"]'),
    "--allow-credentials",
)
GREEDY = {"model": SMOLLM, "temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def text():
    ours = up(SMOLLM, *TEXT_FLAGS, "--enable-scale-out")
    with together(ours, stock_engine(SMOLLM, *TEXT_FLAGS)) as servers:
        yield servers


@whole_and_streamed
@pytest.mark.parametrize("name", BODIES)
def test_the_same_replies_as_stock(text, name, stream):
    api, body, expected = BODIES[name]
    reply = same_outcome(text, api, body | {"stream": stream})
    assert expected in str(reply)


@pytest.mark.parametrize("api", FIELDS)
def test_every_field_is_honoured_or_refused_by_name(text, api):
    from tokenside.providers.upstream.stock.serving import _REQUEST_MODELS

    fields, wrong = _REQUEST_MODELS[api].model_fields, {}
    assert fields.keys() - FIELDS[api].keys() == set(), "add these to tests/support/fields.py"
    for field in fields:
        body = question(api, 3) | setting(api, field)
        if (api, field) in REFUSED:
            status, reply = text[0].post(PATH_OF_API[api], body)
            assert (status, field in str(reply)) == (400, True), reply
            continue
        try:
            same_outcome(text, api, body)
        except (AssertionError, openai.APIError) as error:
            wrong[field] = str(error)
    assert wrong == {}


def test_the_clients_own_ways_to_read_a_stream(text):
    asked = {"model": SMOLLM, "max_tokens": 9, "extra_body": {"temperature": 0}, **chat(QUESTION)}
    with anthropic_client(text[0]).messages.stream(**asked) as stream:
        assert "Paris" in stream.get_final_text()
    with client(text[0]).responses.stream(model=SMOLLM, input=QUESTION, temperature=0) as stream:
        assert "Paris" in stream.get_final_response().output_text


def test_the_sidecars_routes_are_passed_on(text):
    bodies = {path: question(api, 9) for api, path in PATH_OF_API.items()}
    bodies = {f"{path}/render": body | {"request_id": "a"} for path, body in bodies.items()}
    generated = {"request_id": "a", "choices": [{"index": 0, "token_ids": [500]}]}
    bodies |= {
        "/v1/chat/completions/derender": {
            "generate_response": generated,
            "chat_request": chat("a"),
        },
        "/v1/completions/derender": {"generate_responses": [generated]},
        "/v1/messages/count_tokens": BODIES["Anthropic's named tool"][1],
        "/tokenize": chat("Hi"),
        "/detokenize": {"tokens": [500]},
        "/tokenizer_info": None,
        "/version": None,
    }
    assert {*bodies, FINGERPRINT_PATH, INPUT_TOKENS_PATH} == SIDECAR_ROUTES.keys()
    count = client(text[0]).responses.input_tokens.count(model=SMOLLM, input=QUESTION)
    assert (
        count.input_tokens
        == ask_for(text[1], "responses", question("responses", 1)).usage.input_tokens
    )
    status, fingerprint, _ = http_call(text[0].port, FINGERPRINT_PATH)
    assert (status, b'"rf1:' in fingerprint) == ((200, True) if at_least(0, 36) else (404, False))
    varying = dict.fromkeys(("created", "request_id"))
    for path, body in bodies.items():
        # This `vllm serve` has no render routes, so the sidecar's own stands in for it.
        status, ours = text[0].post(path, body)
        with RenderClient(address_of(text[0], "serve")) as sidecar:
            direct = json.loads(sidecar.call_route(path, body or b""))
        stock = direct if path.endswith("render") else text[1].post(path, body)[1]
        if path == "/v1/completions/render":
            (ours,), (stock,) = ours, stock
        assert (status, ours | varying) == (200, stock | varying), path
    long = chat("a " * 9000, model=SMOLLM)
    counts = [anthropic_client(server).messages.count_tokens(**long) for server in text]
    assert counts[0] == counts[1]
    assert counts[0].input_tokens > 9000
    for body in ({"prompt": 5}, {"prompt": "a", "model": "other"}):
        ours, stock = (server.post("/tokenize", body) for server in text)
        assert (ours[0], ours[1]["error"]["type"]) == (stock[0], stock[1]["error"]["type"])


@pytest.mark.parametrize("origin", ["https://app.test", "https://other.test"])
def test_web_pages_get_the_same_leave_as_from_stock(text, origin):
    def outcome_of(server, method, body, headers):
        how = {"Origin": origin, **headers}
        status, _, given = http_call(server.port, PATH_OF_API["chat"], body, how, method=method)
        return status, {k.lower(): v for k, v in given.items() if k.lower().startswith("access-")}

    asking = {"Access-Control-Request-Headers": "authorization, content-type"}
    calls = [
        ("OPTIONS", None, asking | {"Access-Control-Request-Method": m}) for m in ("POST", "PUT")
    ]
    calls += [("POST", question("chat", 1) | more, {}) for more in ({}, {"stream": True}, {"n": 0})]
    for call in calls:
        ours, stock = (outcome_of(server, *call) for server in text)
        assert ours == stock
        assert ("access-control-allow-origin" in ours[1]) == (origin == "https://app.test")


def test_by_default_the_gateway_is_closed_to_web_pages_and_for_rendering(text):
    render, generate, port = (
        address_of(text[0], "serve"),
        address_of(text[0], "generate"),
        free_port(),
    )
    flags = ["--render", render, "--generate", generate, "--port", port]
    with Process([BIN / "tokenside", "gateway", *flags], port) as own:
        for path in (path for path in SIDECAR_ROUTES if path.endswith("render")):
            ours, stock = (server.post(path, question("chat", 1)) for server in (own, text[1]))
            assert (ours[0], ours[1]["error"]["type"]) == (403, stock[1]["error"]["type"])
            assert "--enable-scale-out" in ours[1]["error"]["message"]
        assert http_call(port, FINGERPRINT_PATH)[0] == 403
        wait_for(lambda: ("tokenside_engine_differs", generate, "version") in own.metrics())
        assert own.metrics()["tokenside_engine_differs", generate, "version"] == 0
        status, _, headers = http_call(
            port, "/tokenize", chat("Hi"), {"Origin": "https://app.test"}
        )
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, None)


def test_an_engine_that_ignores_ids_is_sent_none(text):
    render = address_of(text[0], "serve")
    with gateway("--render", render, "--engine", f"127.0.0.1:{text[1].port}") as ours:
        with forwarding(ours, "not_taken" if at_least(0, 36) else "with_ids"):
            same_outcome([ours, text[1]], "chat", question("chat", 2))
        with forwarding(ours, "with_ids"):
            same_outcome([ours, text[1]], "completion", question("completion", 2))
        assert ("Start it with --enable-prompt-token-ids" in ours.log) == at_least(0, 36)


def test_vllm_router_serves_a_chat_through_it(text):
    port, worker = free_port(), f"http://127.0.0.1:{text[0].port}"
    flags = ["--worker-urls", worker, "--policy", "cache_aware", "--host", "127.0.0.1"]
    flags += ["--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    with Process([BIN / "vllm-router", *flags], port) as router:
        body = question("chat", 9)
        assert "Paris" in ask_for(router, "chat", body).choices[0].message.content
        assert "Paris" in str(outcome(router, "chat", body | {"stream": True}))
        assert [model.id for model in client(router).models.list()] == [SMOLLM]


def test_a_stream_that_is_read_to_its_end_counts_as_ok(text):
    before = text[0].metrics()
    for api in [*PATH_OF_API] * 4:
        assert outcome(text[0], api, question(api, 2) | {"stream": True})
    after = text[0].metrics()
    grown = {key[1:]: after[key] - before[key] for key in after if "requests_total" in key[0]}
    assert [grown["OK", path] for path in API_OF_PATH] == [4] * 4
    assert grown["OK", "Respond", "generate"] == 16


def test_up_has_the_metrics_of_all_three(text):
    ask_for(text[0], "chat", question("chat", 1))
    wait_for(lambda: text[0].metrics()["tokenside_requests_total", "OK", "Respond", "generate"])
    counts = text[0].metrics()
    assert counts["tokenside_requests_total", "OK", "/v1/chat/completions"]
    assert counts["tokenside_requests_total", "OK", "RenderChat", "render"]
    assert counts["tokenside_generation_tokens_total", "completion", "generate"]
    assert [key for key in counts if key[0] == "vllm:num_requests_running"]


def test_errors_and_the_model_list(text):
    ours = client(text[0])
    assert [model.id for model in ours.models.list()] == [SMOLLM]
    for stream in (False, True):
        with pytest.raises(openai.NotFoundError, match="does not exist"):
            ours.chat.completions.create(**chat("Hi"), model="other", stream=stream)
        with pytest.raises(openai.BadRequestError, match="logprobs"):  # From the engine.
            ours.completions.create(prompt="Hi", model=SMOLLM, logprobs=999, stream=stream)
        for api in ("chat", "completion", "responses"):  # It would end the engine.
            with pytest.raises(openai.BadRequestError, match="repetition_penalty"):
                body = question(api, 3) | {"repetition_penalty": 1e-40, "stream": stream}
                ask_for(text[0], api, body)
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            ask_for(text[0], "messages", question("messages", 3, model="a") | {"stream": stream})
        with pytest.raises(anthropic.BadRequestError, match=r"400 top_k.*invalid_request_error"):
            ask_for(
                text[0], "messages", question("messages", 3) | {"top_k": 2**70, "temperature": 1}
            )
    for field, value in (("conversation", "conv_a"), ("metadata", {"a": "\ud800"})):
        status, reply = text[0].post("/v1/responses", question("responses", 3) | {field: value})
        assert (status, reply["error"]["param"]) == (400, field)
    with pytest.raises(openai.NotFoundError, match="Stored responses"):
        ours.responses.retrieve("resp_a")
    with pytest.raises(openai.BadRequestError, match=r"38400 choices.*--max-choices"):
        ours.completions.create(prompt=["Hi"] * 300, model=SMOLLM, n=128)
    with pytest.raises(openai.NotFoundError, match="POST /v1/chat/completions"):
        ours.embeddings.create(model=SMOLLM, input="Hi")
    assert f"curl http://127.0.0.1:{text[0].port}/v1/chat/completions" in text[0].log


def test_a_client_that_hangs_up_aborts_its_generation(text):
    def running():
        return sum(
            v for key, v in text[0].metrics().items() if key[0] == "vllm:num_requests_running"
        )

    with GenerationClient(address_of(text[0], "generate")) as service:
        for api in ("chat", "completion", "responses"):
            endless = question(api, 4000) | {"logit_bias": {"2": -100}, "request_id": "twice"}
            with ask_for(text[0], api, endless | {"stream": True}) as stream:
                next(stream)
                with pytest.raises(openai.APITimeoutError):
                    ask_for(text[0], api, endless, timeout=1)
                wait_for(lambda: service.model_info().open_calls == 1 == running(), 20)
            wait_for(lambda: not (service.model_info().open_calls or running()), 20)
    assert text[0].metrics()["tokenside_requests_total", "CANCELLED", "Respond", "generate"] == 6


def test_verify_falls_back_to_an_engines_tokenize(text):
    address = address_of(text[0], "serve")
    status, out, _ = tokenside("verify", "--server", address, "--vllm", f"127.0.0.1:{text[1].port}")
    assert status == 0, out
    assert "its /tokenize is compared" in out
    assert "7 same" in out


def test_a_service_that_is_down_gives_503_and_ctrl_c_stops_all(text):
    """Last, since it stops the shared servers."""
    ours, port = text[0], free_port()
    render, generate = address_of(ours, "serve"), address_of(ours, "generate")
    flags = ["--render", render, "--generate", generate, "--http", f"127.0.0.1:{port}"]
    with Process([BIN / "tokenside", "gateway", *flags], port) as own:
        assert client(own).completions.create(**GREEDY, prompt="Hi").choices[0].text
        family = ours.processes()
        ours.popen.send_signal(signal.SIGINT)
        assert ours.popen.wait(60) == 0
        wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))
        status, reply = own.post("/v1/completions", {"prompt": "Hi"})
        assert (status, reply["error"]["code"]) == (503, 503)
        wait_for(lambda: own.health() == 503)
        assert http_call(port, "/live")[0] == 200
