"""In front of stock `vllm serve`: through the gateway and through Envoy, as if asked directly."""

import asyncio
import gzip
import json
import shutil
import signal
from types import SimpleNamespace

import openai
import pytest

from tokenside.client import AsyncRenderClient, RenderClient
from tokenside.core.routes import INPUT_TOKENS_PATH, PATH_OF_API
from tokenside.gateway.backends import Replicas
from tokenside.gateway.forwarding import comparison
from tokenside.gateway.forwarding.engine import Engine

from .support import folders
from .support.bodies import calls, chat, result, tool
from .support.engines import stock_engine, together
from .support.envoy import MODES, Envoy
from .support.folders import SMOLLM
from .support.gateways import address_of, forwarded, forwarding, gateway, up
from .support.official_clients import ask_for, openai_client, same_outcome
from .support.processes import Sidecar, free_port, http_call, wait_for
from .support.questions import BODIES, QUESTION, question, whole_and_streamed
from .support.setups import HERMES, TAKES_IDS
from .support.tap import Tap
from .support.vocabularies import template

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:deprecated")]
CHAT, COUNT = PATH_OF_API["chat"], "x-tokenside-prompt-tokens"
SHOWS_IDS = {"return_token_ids": True}
EVERY_FACE = pytest.mark.parametrize("face", range(3), ids=["gateway", *MODES])


def model_flags(tokenizer=None):
    tokenizer = tokenizer or folders.model("smollm2-bos")
    return *HERMES, "--tokenizer", tokenizer, "--served-model-name", SMOLLM, "b"


def flags_with_template(folder, text):
    """`--chat-template` would also change how vLLM converts Anthropic's system messages."""
    shutil.copytree(folders.model("smollm2-bos"), folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(text)
    return model_flags(str(folder))


@pytest.fixture(scope="module")
def rig():
    """All that is sent on goes through `tap`."""
    flags = *model_flags(), "--dtype", "float32", "--enforce-eager", *TAKES_IDS
    stock, processor = stock_engine(SMOLLM, *flags), f"127.0.0.1:{free_port()}"
    tap = Tap(stock.port)
    ours = up(SMOLLM, "--engine", f"{tap.url}/v1", "--ext-proc", processor, *flags)
    envoys = [Envoy(processor, tap.port, mode) for mode in MODES]
    with together(stock, tap, ours, *envoys):
        faces = [ours, *envoys]
        yield SimpleNamespace(stock=stock, tap=tap, ours=ours, faces=faces, all=[*faces, stock])


def sent_ids(rig):
    return json.loads(rig.tap.seen[-1].body).get("kv_transfer_params", {}).get("prompt_token_ids")


def engines_ids(rig, body):
    return rig.stock.post(CHAT, body | SHOWS_IDS | {"max_tokens": 1})[1]["prompt_token_ids"]


@whole_and_streamed
@pytest.mark.parametrize("name", BODIES)
def test_the_same_replies_with_ids(rig, name, stream):
    api, body, expected = BODIES[name]
    with forwarding(rig.ours, "with_ids"):
        assert expected in str(same_outcome(rig.all, api, body | {"stream": stream}))


LOOP = chat("Weather?", calls("{}"), result(0), tools=[tool()], tool_choice="none")
# A name: the API, what its body sets, and what becomes of it.
OPTIONS = {
    "a chat's echo": ("chat", {"echo": True, "add_generation_prompt": False}, "option"),
    "the prompt's text": ("chat", {"return_prompt_text": True}, "option"),
    "a completion's echo": ("completion", {"echo": True}, "option"),
    "a prompt of IDs": ("completion", {"prompt": [1, 500]}, "option"),
    "a response's messages": ("responses", {"enable_response_messages": True}, "option"),
    "a BOS": ("completion", SHOWS_IDS, "with_ids"),
    "no BOS": ("completion", SHOWS_IDS | {"add_special_tokens": False}, "with_ids"),
    "a cut completion": ("completion", SHOWS_IDS | {"truncate_prompt_tokens": 3}, "with_ids"),
    "a cut chat": ("chat", SHOWS_IDS | {"truncate_prompt_tokens": 9}, "with_ids"),
    "a tool loop": ("chat", SHOWS_IDS | LOOP, "with_ids"),
    "an alias and a salt": ("chat", {"model": "b", "cache_salt": "c"}, "with_ids"),
    "a suffix": ("completion", {"suffix": "a"}, "refused"),
    "an unknown model": ("chat", {"model": "other"}, "refused"),
    "too long": ("chat", chat("a " * 9000), "refused"),
    "a stored response": ("responses", {"previous_response_id": "resp_a"}, "refused"),
}


@whole_and_streamed
@pytest.mark.parametrize("name", OPTIONS)
def test_the_same_replies_whatever_the_options(rig, name, stream):
    api, fields, expected = OPTIONS[name]
    with forwarding(rig.ours, expected):
        reply = same_outcome(rig.all, api, question(api, 2) | fields | {"stream": stream})
    assert (reply in (400, 404)) == (expected == "refused")
    if "BOS" in name:
        assert (reply[0]["choices"][0]["prompt_token_ids"][0] == 1) == (name == "a BOS")


@EVERY_FACE
def test_only_the_ids_and_the_count_are_added(rig, face):
    sent = b'{ "messages":[{"role":"user","content":"caf\\u00e9"}] ,"max_tokens":1,"top_p":1.0e0}\n'
    headers = {"X-Own": "café".encode().decode("latin-1"), COUNT: "1", "X-Request-Id": "mine"}
    headers["Cookie"] = "a" * 9000
    status, reply, _ = http_call(rig.faces[face].port, f"{CHAT}?a=%2F", sent, headers)
    assert (status, json.loads(reply)["id"]) == (200, "chatcmpl-mine")
    ids, seen = engines_ids(rig, json.loads(sent)), rig.tap.seen[-1]
    added = ',"kv_transfer_params":{"prompt_token_ids":%s}' % str(ids).replace(" ", "")  # noqa: UP031
    assert seen.body == sent.replace(b"e0}", b"e0%s}" % added.encode())
    assert (seen.target, seen.headers[COUNT]) == (f"{CHAT}?a=%2F", str(len(ids)))
    assert seen.headers["x-own"] == "café".encode().decode("latin-1")


@EVERY_FACE
@pytest.mark.parametrize("echo", [False, True])
def test_a_clients_own_ids_never_reach_the_engine(rig, face, echo):
    body = question("chat", 1) | SHOWS_IDS | {"echo": echo}
    forged = json.dumps(body | {"kv_transfer_params": {"prompt_token_ids": [5, 6], "own": 1.0}})
    assert echo or rig.stock.post(CHAT, forged.encode())[1]["prompt_token_ids"] == [5, 6]
    ids = engines_ids(rig, body)
    for sent, headers in (
        (forged.replace('token_ids": [', 'token_id\\u0073": [').encode("utf-16"), {}),
        (gzip.compress(forged.encode()), {"Content-Encoding": "gzip"}),
    ):
        assert rig.faces[face].post(CHAT, sent, headers)[1]["prompt_token_ids"] == ids
        seen = rig.tap.seen[-1]
        own_ids = {} if echo else {"prompt_token_ids": ids}
        assert json.loads(seen.body)["kv_transfer_params"] == {"own": 1.0} | own_ids
        assert seen.headers[COUNT] == str(len(ids))


def test_inference_routes_pass_through_and_admin_routes_do_not(rig):
    forged = {"kv_transfer_params": {"prompt_token_ids": [5, 6]}}
    for path, body in {
        "/version": None,
        "/tokenize": chat("Hi"),
        "/v1/embeddings": {"input": "Hi"},  # This model has none, and the engine says so.
        "/v1/responses/resp_a": None,
        "/v1/messages/count_tokens": question("messages", 1),
        CHAT: b'{"messages": [',
    }.items():
        assert rig.ours.post(path, body) == rig.stock.post(path, body)
        assert rig.tap.seen[-1].target == path
    assert [model.id for model in openai_client(rig.ours).models.list()] == [SMOLLM, "b"]
    reply = rig.ours.post("/invocations", question("chat", 1) | SHOWS_IDS | forged)[1]
    assert reply["prompt_token_ids"] == engines_ids(rig, question("chat", 1))
    count = rig.ours.post(INPUT_TOKENS_PATH, question("responses", 1) | forged)[1]
    assert (
        count["input_tokens"]
        == ask_for(rig.stock, "responses", question("responses", 1)).usage.input_tokens
    )
    before = len(rig.tap.seen)
    for path in (
        *("/v1/load_lora_adapter", "/reset_prefix_cache", "/sleep", "/collective_rpc"),
        *("/v1/responses/..%2F..%2Fsleep%3F/cancel", "/v1/responses/../cancel", f"{CHAT}/../../a"),
    ):
        assert {http_call(face.port, path, {})[0] for face in rig.faces} == {404}, path
    assert len(rig.tap.seen) == before


@EVERY_FACE
def test_a_hang_up_reaches_the_engine(rig, face):
    def running():
        metrics = rig.stock.metrics()
        return sum(v for key, v in metrics.items() if key[0] == "vllm:num_requests_running")

    endless = question("chat", 4000) | {"logit_bias": {"2": -100}}
    with ask_for(rig.faces[face], "chat", endless | {"stream": True}) as stream:
        next(stream)
        with pytest.raises(openai.APITimeoutError):
            ask_for(rig.faces[face], "chat", endless, timeout=1)
        wait_for(lambda: running() == 1, 20)
    wait_for(lambda: not running(), 20)


def test_keys(rig):
    both = "--render", address_of(rig.ours, "serve"), "--engine", rig.tap.url
    both += "--backend-api-key", "engine"
    with together(gateway(*both), gateway(*both, "--api-key", "own")) as (unlocked, locked):
        for server, passed_on in ((unlocked, "own"), (locked, "engine")):
            reply = server.post(CHAT, question("chat", 1), {"Authorization": "Bearer own"})
            assert reply[0] == 200
            assert rig.tap.seen[-1].headers["authorization"] == f"Bearer {passed_on}"
        assert unlocked.post(CHAT, question("chat", 1))[0] == 200
        assert "authorization" not in rig.tap.seen[-1].headers
        assert locked.post(CHAT, question("chat", 1))[0] == 401


TEMPLATE = template("qwen2_5")
# A name: the sidecar's template, its other flags, and what differs.
WRONG_SIDECARS = {
    "a letter about tools": (TEMPLATE.replace("# Tools", "# tools"), (), "tokens"),
    "no tools if none is chosen": (TEMPLATE, ("--exclude-tools-when-tool-choice-none",), "tokens"),
    "a shorter context": (TEMPLATE, ("--max-model-len", "4096"), "context"),
}


@pytest.mark.parametrize("name", WRONG_SIDECARS)
def test_a_sidecar_that_differs_changes_no_answer(rig, name, tmp_path):
    text, flags, aspect = WRONG_SIDECARS[name]
    processor = f"127.0.0.1:{free_port()}"
    with (
        Sidecar(SMOLLM, *flags_with_template(tmp_path, text), *flags) as sidecar,
        together(
            gateway("--render", sidecar.address, "--engine", rig.tap.url, "--ext-proc", processor),
            Envoy(processor, rig.tap.port, MODES[0]),
        ) as (ours, envoy),
    ):
        with forwarding(ours, "differs"):
            for stream in (False, True):
                body = question("chat", 2) | LOOP | SHOWS_IDS | {"stream": stream}
                same_outcome([ours, envoy, rig.stock], "chat", body)
        assert sent_ids(rig) is None
        assert ours.metrics()["tokenside_engine_differs", rig.tap.url, aspect] == 1
        assert "may render other tokens" in ours.log


def test_an_engine_that_changes_or_is_lost(rig):
    """The tap is turned to a server that only renders, to no server, and back."""
    tap = Tap(rig.stock.port)
    flags = "--render", address_of(rig.ours, "serve"), "--engine", tap.url, "--probe-every", "1"
    with together(tap, gateway(*flags), Sidecar(SMOLLM)) as (_, ours, renderer):
        tap.onward_port = renderer.port
        wait_for(lambda: "Is it a renderer" in ours.log)
        tap.onward_port = free_port()
        wait_for(lambda: ours.health() == 503)
        status, reply = ours.post(CHAT, question("chat", 1))
        assert (status, "engine cannot be reached" in reply["error"]["message"]) == (503, True)
        assert forwarded(ours) == {"unverified": 1}
        tap.onward_port = rig.stock.port
        wait_for(lambda: ours.post(CHAT, question("chat", 1)) and forwarded(ours)["with_ids"])
        assert ours.health() == 200


def test_a_template_that_reads_the_clock_needs_new_probes_after_any_midnight(
    rig, monkeypatch, tmp_path
):
    midnight = 1_800_000_000 // 900 * 900  # In some time zone.
    now = [midnight - 20]
    monkeypatch.setattr(comparison, "time", lambda: now[0])

    async def objections(address):
        engine, sidecars = Engine(rig.tap.url, None), Replicas(AsyncRenderClient, address)
        compared, found = comparison.Comparison(engine, sidecars, 60), []
        prompt = await sidecars.call({}, lambda client: client.chat(chat("Hi")))
        for now[0] in (midnight - 20, midnight - 2, midnight + 2, midnight + 6, midnight + 200):
            before = compared.objection("chat", prompt)
            if now[0] < midnight + 200:
                await compared.begin_if_due()
            found.append((before, compared.objection("chat", prompt)))
        await asyncio.gather(engine.close(), sidecars.close())
        return found

    with_a_clock = '{%- set _ = strftime_now is defined and strftime_now("%d") %}' + TEMPLATE
    with Sidecar(SMOLLM, *flags_with_template(tmp_path, with_a_clock)) as sidecar:
        found = asyncio.run(objections(sidecar.address))
    until_probed, none = ("unverified", None), ("unverified", "unverified")
    assert found == [until_probed, none, none, until_probed, none]
    with RenderClient(address_of(rig.ours, "serve")) as usual:
        assert not usual.model_info().reads_clock


def test_a_sidecar_that_freezes_or_is_killed_changes_no_answer(rig):
    def sidecars_front():
        return rig.ours.processes()[0].children()[0]

    body = question("chat", 3) | SHOWS_IDS
    sidecars_front().send_signal(signal.SIGSTOP)
    with forwarding(rig.ours, "sidecar_slow"):
        same_outcome([rig.ours, rig.stock], "chat", body)
    with ask_for(rig.faces[1], "chat", question("chat", 12) | {"stream": True}) as stream:
        next(stream)
        sidecars_front().kill()
        assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in stream)
    forged = {"kv_transfer_params": {"prompt_token_ids": [5, 6]}}
    with forwarding(rig.ours, "sidecar_down"):
        for stream in (False, True):
            same_outcome(rig.all, "chat", body | {"stream": stream})
        for face in rig.faces:
            reply = face.post(CHAT, body | forged, {COUNT: "1"})[1]
            assert reply["prompt_token_ids"] == engines_ids(rig, body)
            assert COUNT not in rig.tap.seen[-1].headers
    assert rig.ours.health() == 200
    wait_for(lambda: "started again" in rig.ours.log)
    wait_for(lambda: rig.ours.post(CHAT, body) and sent_ids(rig), 200, "IDs from a new sidecar")
    assert len(rig.ours.processes()[0].children()) == 1
    assert QUESTION not in rig.ours.log
