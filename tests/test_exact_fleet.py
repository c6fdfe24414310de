"""Three kinds of model from one sidecar, each against a stock server with the same flags."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from tokenside.client import CallError, RenderClient

from .support import engine_hashes, folders
from .support.bodies import chat, look, picture, prose
from .support.conversations import Conversations
from .support.engines import together
from .support.media_host import MediaHost
from .support.model_files import ConfigMap
from .support.pair import ROUTES
from .support.processes import Sidecar, http_call, tokenside, wait_for
from .support.replies import as_reply, decoded
from .support.stock import Stock
from .support.typed import to_typed

NAMES = ("jinja", "encoder", "vision")
ID = {"x-request-id": "compare"}


def files():
    tools = {"enable-auto-tool-choice": True, "tool-call-parser": "hermes"}
    return {
        "jinja": tools
        | {
            "model": folders.model("qwen2.5-small"),
            "served-model-name": ["jinja", "alias"],
            "lora-modules": ["sql=/adapters/sql"],
            "max_model_len": 20_000,
            "host": "127.0.0.1",
            "port": 1,
            "gpu-memory-utilization": 0.8,
        },
        "encoder": tools
        | {
            "model": folders.model("mistral"),
            "served-model-name": "encoder",
            "tokenizer-mode": "mistral",
            "tool-call-parser": "mistral",
        },
        "vision": tools
        | {
            "model": folders.model("qwen2.5-vl"),
            "served-model-name": "vision",
            "limit-mm-per-prompt": {"video": 0},
            "mm-processor-kwargs.max_pixels": 401408,
        },
    }


def stock_for(model, host=None, port=None, **file):
    """`vllm launch render` cannot read `--config`: it puts the file's flags before `render`."""
    flags = []
    for key, value in file.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        flags += [f"--{key}", *(v if isinstance(v, str) else json.dumps(v) for v in values)]
    return Stock(model, *flags, *engine_hashes.FLAGS)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    config = ConfigMap(tmp_path_factory.mktemp("models"), **files())
    engines = MediaHost()
    flags = ["--workers", "2", "--access-log", "--audit-every", "7"]
    for name in ("jinja", "encoder"):
        cards = [{"id": name}, {"id": "both", "root": f"/{name}", "parent": name}]
        flags += ["--lora-from", engines.url(json.dumps({"data": cards}).encode())]
    sidecar = Sidecar(config.flag, *flags)
    stocks = {name: stock_for(**file) for name, file in config.files.items()}
    client = RenderClient(sidecar.address, timeout=120, metadata=ID)
    with engines, together(sidecar, *stocks.values()), closing(client):
        yield SimpleNamespace(sidecar=sidecar, stocks=stocks, client=client)


def same(fleet, name, body, api="chat"):
    body = {"model": name} | body
    status, expected = fleet.stocks[name].post(ROUTES[api], body, ID)
    assert status == 200, expected
    replies = [fleet.sidecar.post(ROUTES[api], body, ID)[1], expected]
    ours, expected = (decoded(one[0] if api == "completion" else one) for one in replies)
    assert ours == expected
    payload = f"MEDIA_PAYLOAD_{body.get('mm_payload', 'tensors').upper()}"
    for form in [body, to_typed(body)] if api in ("chat", "completion") else [body]:
        prompt = getattr(fleet.client, api)(form, return_generation=True, media_payload=payload)
        assert as_reply(prompt[0] if api == "completion" else prompt) == expected
    return expected["token_ids"]


def test_the_same_conversations_go_to_each_model_in_turn(fleet):
    before = fleet.sidecar.metrics()
    for body in Conversations(5, text_beside_calls=False, reasoning=False).chats(12):
        assert len({tuple(same(fleet, name, body)) for name in NAMES}) >= 2
    after = fleet.sidecar.metrics()
    for name in NAMES:
        key = "tokenside_fast_path_total", name, "template"
        assert after[key] - before[key] == 36
        assert after["tokenside_cache_lookups_total", "messages", name, "hit"]


@pytest.mark.parametrize("name", NAMES)
def test_every_api(fleet, name):
    same(fleet, name, {"prompt": prose()[:300]}, "completion")
    same(fleet, name, chat("Hi", system="Be brief.", max_tokens=9), "messages")
    same(fleet, name, {"input": "Hi", "request_id": "a"}, "responses")
    expected = fleet.stocks[name].post("/tokenize", {"prompt": "Café 漢"})[1]["tokens"]
    assert fleet.client.tokenize("Café 漢", model=name) == expected
    assert fleet.client.detokenize(expected, model=name).text.endswith("Café 漢")


@pytest.mark.parametrize("payload", ["none", "tensors"])
def test_images_follow_their_models_own_flags(fleet, payload):
    body = look(picture((1400, 900)), mm_payload=payload)
    assert len(same(fleet, "vision", body)) < 600
    with pytest.raises(CallError, match="INVALID_ARGUMENT"):
        fleet.client.chat(body | {"model": "jinja"})


def test_a_batch_and_calls_at_once_may_mix_models(fleet):
    bodies = [chat(f"Question {n}", model=NAMES[n % 3]) for n in range(30)]
    expected = [fleet.stocks[one["model"]].post(ROUTES["chat"], one)[1] for one in bodies]
    expected = [reply["token_ids"] for reply in expected]
    *results, unknown = fleet.client.batch([*bodies, chat("Hi", model="other")])
    assert [result.prompts[0].token_ids for result in results] == expected
    assert unknown.error.reason == "MODEL_NOT_FOUND"
    with ThreadPoolExecutor(8) as threads:
        assert [one.token_ids for one in threads.map(fleet.client.chat, bodies)] == expected


def test_a_model_is_chosen_by_an_alias_an_adapter_or_the_option(fleet):
    expected = same(fleet, "jinja", chat("Hi"))
    assert same(fleet, "jinja", chat("Hi", model="alias")) == expected
    assert fleet.client.chat(chat("Hi", model="sql")).token_ids == expected
    assert fleet.client.chat(chat("Hi", model="encoder"), model="jinja").token_ids == expected
    twice = b'{"model": "encoder", "messages": [{"role": "user", "content": "Hi"}], "model": "sql"}'
    assert fleet.client.chat(twice).token_ids == expected


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (chat("Hi", model="other"), 404, "The models are: encoder, jinja, vision"),
        (chat("Hi", model="both"), 400, "is on several models: encoder, jinja"),
        (chat("Hi"), 400, "names no model"),
        (chat("Hi", model=5), 400, "names no model"),
        (b'{"model": "jinja", ', 400, "JSON"),
    ],
    ids=range(5),
)
def test_a_request_for_no_served_model_is_refused(fleet, body, status, words):
    got, reply = fleet.sidecar.post(ROUTES["chat"], body)
    assert got == status
    assert words in reply["error"]["message"]


def test_an_adapter_of_the_calls_own_gives_the_engines_hashes(fleet):
    body = chat(prose()[:700], model="jinja")
    how = {"block_size": 16, "algorithm": "sha256", "lookahead_tokens": 0}

    def ours(**options):
        prompt = fleet.client.chat(body, block_hashes=how, **options)
        return prompt.model, [digest.hex() for digest in prompt.block_hashes.digests]

    def engines(adapter):
        asked = {"body": body, "adapter": adapter, "tower_lora": False, **how}
        return fleet.stocks["jinja"].post(engine_hashes.ROUTE, asked)[1]

    for name, path in [("new", "/a"), ("new", "/b"), ("sql", "/c")]:
        assert ours(lora={"name": name, "path": path}) == (name, engines((name, path)))
    assert ours(lora={"name": "sql"}) == ("sql", engines(("sql", "/adapters/sql")))
    assert ours(lora={"name": "both"}) == ("both", engines(("both", "/jinja")))
    assert ours() == ("jinja", engines(None))
    for options, code in [
        ({"lora": {"name": "new"}}, "NOT_FOUND"),
        ({"lora": {"name": "vision"}}, "NOT_FOUND"),
        ({"lora": {"name": "sql"}, "model": "encoder"}, "NOT_FOUND"),
        ({"lora": {"name": "new", "path": "/a"}, "model": "other"}, "NOT_FOUND"),
        ({"lora": {"path": "/a"}}, "INVALID_ARGUMENT"),
    ]:
        with pytest.raises(CallError, match=code):
            ours(**options)


def test_each_model_is_described(fleet):
    models = {one.served_names[0]: one for one in fleet.client.model_info().models}
    assert models.keys() == set(NAMES)
    assert models["jinja"] == fleet.client.model_info("sql")
    assert models["jinja"].max_model_len == 20_000
    assert "image" in models["vision"].modalities
    assert len({one.fingerprint.SerializeToString() for one in models.values()}) == 3
    for name, info in models.items():
        assert fleet.client.chat(chat("Hi", model=name)).fingerprint == info.fingerprint
    with pytest.raises(CallError, match="NOT_FOUND"):
        fleet.client.model_info("other")
    cards = json.loads(http_call(fleet.sidecar.port, "/v1/models")[1])["data"]
    assert {card["id"] for card in cards} == {*NAMES, "alias", "sql", "both"}


def test_the_log_and_the_metrics_name_the_model(fleet):
    logged, before = len(fleet.sidecar.log), fleet.sidecar.metrics()
    fleet.client.chat(chat("Hi", model="alias"))
    with pytest.raises(CallError):
        fleet.client.chat(chat("Hi", model="made-up"))
    after = fleet.sidecar.metrics()
    key = "tokenside_requests_total", "OK", "RenderChat", "jinja"
    assert after[key] == before[key] + 1
    assert not any("made-up" in key for key in after)
    wait_for(lambda: "model=jinja" in fleet.sidecar.log[logged:])
    assert "jinja.yaml: skipping the engine's own address: host port" in fleet.sidecar.log


def test_audits_take_each_requests_own_model(fleet):
    def audited(name):
        fleet.client.chat(chat("Hi", model=name))
        return fleet.sidecar.metrics()["tokenside_audits_total", name, "same"]

    for name in NAMES:
        wait_for(lambda name=name: audited(name))
    assert not any("different" in key for key in fleet.sidecar.metrics())


def test_verify_finds_the_engines_model(fleet):
    url = f"http://127.0.0.1:{fleet.stocks['vision'].port}"
    status, out, err = tokenside("verify", "--server", fleet.sidecar.address, "--vllm", url)
    assert status == 0, out + err
