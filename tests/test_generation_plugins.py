"""The generation service with a KV connector and an adapter resolver."""

import json
import signal
from contextlib import closing
from types import SimpleNamespace

import pytest

from tokenside.client import CallError
from tokenside.v1.generation_pb2 import GenerateRequest, RespondRequest
from tokenside.v1.prompt_pb2 import RenderedPrompt

from .support.bodies import chat
from .support.engines import ONE_THREAD, Generator, make_adapter, together
from .support.folders import ROOT, SMOLLM
from .support.processes import BIN, Process, Sidecar, free_port, wait_for
from .support.stallers import DeafGrpcCall

pytestmark = pytest.mark.engine
PATH = "/v1/chat/completions"
ENDLESS = {"max_tokens": 900, "logit_bias": {2: -100}}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    (record := folder / "record").touch()
    connector = {
        "kv_connector": "RecordingConnector",
        "kv_connector_module_path": "tests.support.recording_connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"record": str(record)},
    }
    make_adapter(folder / "found", seed=1, base_model=SMOLLM)
    flags = f"""
        --enable-lora --lora-target-modules o_proj --max-model-len 1000 --max-loras 2
        --lora-modules declared={make_adapter(folder / "declared")} --client-timeout 1
        --shutdown-timeout 77 --drain-timeout 0 --max-body-mb 1
    """.split()
    flags += ["--kv-transfer-config", json.dumps(connector)]
    env = ONE_THREAD | {"PYTHONPATH": str(ROOT), "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    env |= {"VLLM_LORA_RESOLVER_CACHE_DIR": str(folder)}
    sidecar, service, port = Sidecar(SMOLLM), Generator(SMOLLM, *flags, env=env), free_port()
    addresses = "--render", sidecar.address, "--generate", service.address
    gateway = Process([BIN / "tokenside", "gateway", *addresses, "--port", port], port)
    with together(sidecar, service, gateway):
        yield SimpleNamespace(**locals(), client=service.client)


def prefilled(name, **fields):
    params = {"do_remote_prefill": True, "name": name}
    return chat("Hi", kv_transfer_params=params, **{"max_tokens": 2} | fields)


def told(rig, name):
    """The number of tokens with which the connector has seen each request of that name end."""
    rig.gateway.post(PATH, chat("Hi", max_tokens=1))  # The engine takes its requests in order.
    lines = map(json.loads, rig.record.read_text().splitlines())
    return [tokens for its_name, tokens in lines if its_name == name]


@pytest.mark.parametrize(
    ("refuser", "fields"),
    [
        ("the sidecar", {"model": "other"}),
        ("the gateway", {"n": 3000}),
        ("the service", {"return_prompt_text": True}),
        ("the service's transport", {"user": "gzip" * 400_000}),
        ("vLLM's route", {"max_tokens": 5000}),
        ("the service's bounds", {"repetition_penalty": 1e9, "stream": True}),
        ("the engine", {"logprobs": True, "top_logprobs": 1000, "stream": True}),
    ],
)
def test_the_connector_is_told_once_of_a_refused_remote_prefill(rig, refuser, fields):
    assert rig.gateway.post(PATH, prefilled(refuser, **fields))[0] in (400, 404, 413)
    assert told(rig, refuser) == [0]


def test_generate_tells_the_connector_of_a_refusal_and_of_nothing_else(rig):
    prompt = rig.sidecar.client.chat(prefilled("generate"), return_generation=True)
    with pytest.raises(CallError, match="INVALID_ARGUMENT"):
        list(rig.client.generate(prompt, temperature=-1))
    assert told(rig, "generate") == [0]
    list(rig.client.generate(prompt))
    assert rig.gateway.post(PATH, prefilled("generate"))[0] == 200
    assert told(rig, "generate") == [0, 2, 2]


def test_generate_returns_the_connectors_transfer_params(rig):
    body = chat("Hi", kv_transfer_params={"do_remote_decode": True}, max_tokens=3)
    *earlier, last = rig.client.generate(rig.sidecar.client.chat(body, return_generation=True))
    assert json.loads(last.kv_transfer_params_json)["remote_block_ids"]
    assert not any(reply.kv_transfer_params_json for reply in earlier)


def test_an_adapter_that_is_found_at_run_time_has_its_own_weights(rig):
    def first_logprob(model):
        body = chat("Hi", max_tokens=1, temperature=0, logprobs=True)
        prompt = rig.sidecar.client.chat(body, return_generation=True)
        text = json.dumps(body | {"model": model}).encode()
        (reply,) = rig.client.respond(RespondRequest(path=PATH, body_json=text, prompts=[prompt]))
        return json.loads(reply.body)["choices"][0]["logprobs"]["content"][0]["logprob"]

    assert len({round(first_logprob(name), 3) for name in (SMOLLM, "declared", "found")}) == 3


def test_a_stream_that_is_not_read_is_closed_and_frees_the_engine(rig):
    request = GenerateRequest(prompt=RenderedPrompt(token_ids=[504]), sampling=ENDLESS)
    method = "/tokenside.v1.GenerationService/Generate"
    with closing(DeafGrpcCall(rig.service.address, method, request.SerializeToString())) as call:
        assert call.is_closed_by_the_server.wait(20)
    assert not rig.client.model_info().open_calls
    wait_for(lambda: not rig.service.running())


def test_shutdown_timeout_lets_a_stream_finish(rig):
    """Last, since it stops the shared service."""
    stream = rig.client.generate(RenderedPrompt(token_ids=[504]), **ENDLESS | {"max_tokens": 40})
    next(stream)
    rig.service.popen.send_signal(signal.SIGTERM)
    assert list(stream)[-1].usage.completion_tokens == 40
    assert rig.service.popen.wait(30) == 0
