"""The `tokenside` command, as a person runs it."""

import json
import subprocess
import sys

import pytest

from tokenside.client import batch_item
from tokenside.providers.upstream.version import at_least

from .support import folders
from .support.bodies import chat, look, picture
from .support.pair import ROUTES
from .support.processes import failed_start, free_port, tokenside
from .support.setups import HERMES, on

ONE, TWO = chat("Café 漢"), {"prompt": "Two"}
LINES = f"{json.dumps(ONE, ensure_ascii=False)}\n{json.dumps(TWO)}\n"


@on("qwen2.5-vl")
def test_render_shows_boundaries_and_spans_and_escapes_controls(pair):
    bodies = [look(picture()), chat("Hi", model="other"), chat("red \x1b[31m [bold]text")]
    stdin = "\n".join(map(json.dumps, bodies)).encode()
    status, out, err = tokenside("render", "--server", pair.sidecar.address, stdin=stdin)
    assert status == 1
    assert "<|vision_start|>│[image: 4 tokens]│<|vision_end|>│What│ is│ this│?│" in out
    assert pair.client.chat(bodies[0]).features[0].hash in out
    assert "\x1b" not in out
    assert "\\x1b[31m [bold]text" in out.replace("│", "")
    assert "standard input, line 2: NOT_FOUND" in err


@on("qwen2.5")
def test_render_shows_the_salt_and_the_adapter(pair):
    bodies = [chat("Hi"), chat("Hi", cache_salt="tenant"), chat("Hi", model="sql")]
    stdin = json.dumps([*bodies, chat("Hi", model="alias")]).encode()
    _, out, _ = tokenside("render", "--server", pair.sidecar.address, stdin=stdin)
    heads = [line.partition(" tokens")[2] for line in out.splitlines() if "input, line" in line]
    assert heads == ["", ", salt tenant", ", adapter sql", ""]


@on("qwen2.5")
def test_a_mixed_log_with_bad_lines(pair):
    claude = {"model": "main", "max_tokens": 9, "system": "Be brief.", **chat("Hi")}
    bodies = {"chat": ONE, "completion": TWO, "messages": claude, "responses": {"input": "Hi"}}
    if not at_least(0, 35):
        del bodies["messages"], bodies["responses"]
    lines = [json.dumps({"custom_id": "a", "url": "/v1/completions", "body": {"prompt": []}})]
    lines += [json.dumps(ONE)[:20], *map(json.dumps, bodies.values())]
    lines.append(json.dumps({"custom_id": "z", "url": "/v1/chat/completions", "body": ONE}))
    stdin = "\n".join(lines).encode()
    status, out, err = tokenside("render", "--server", pair.sidecar.address, "--json", stdin=stdin)
    refused, cut, *rendered, last = map(json.loads, out.splitlines())
    assert (status, refused["custom_id"], last["custom_id"]) == (1, "a", "z")
    assert (cut, "error" in refused) == ({"request": 2, "error": "cut short"}, True)
    assert "line 2: cut short" in err

    replies = [pair.stock.post(ROUTES[api], body)[1] for api, body in bodies.items()]
    expected = [(one[0] if isinstance(one, list) else one)["token_ids"] for one in replies]
    assert [one["token_ids"] for one in rendered] == expected
    for form in (bodies.values(), [json.dumps(body).encode() for body in bodies.values()]):
        assert [one.prompts[0].token_ids for one in pair.client.batch(form)] == expected
    with pytest.raises(ValueError, match='"system" and OpenAI\'s "stop"'):
        pair.client.batch([claude | {"stop": "."}])
    (told,) = pair.client.batch([batch_item(claude | {"stop": "."}, "chat")])
    assert told.prompts[0].token_ids == pair.renders(chat("Hi"))["token_ids"]


@on("smollm2")
def test_render_loads_a_model_and_prints_json(pair, tmp_path):
    stdin = json.dumps([ONE | {"model": "in-production"}, TWO]).encode()
    status, out, err = tokenside("render", "--model", pair.model, *HERMES, "--json", stdin=stdin)
    assert status == 0, err
    expected = [pair.renders(ONE), *pair.renders(TWO)]
    lines = [json.loads(line) for line in out.splitlines()]
    assert [line["token_ids"] for line in lines] == [one["token_ids"] for one in expected]
    assert "Loading the tokenizer" in err


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["render", "missing.json", "--server", "unix:none"], "cannot read missing.json"),
        (["render"], "one of --model MODEL and --server ADDRESS"),
        (["render", "--server", f"127.0.0.1:{free_port()}"], "UNAVAILABLE"),
        (["diff", "-", "--server", "unix:none"], "give two files, not 1"),
        (["diff", "-", "-", "--server", "unix:none"], "holds more than one request"),
        (["reuse", "--server", "unix:none"], "give one file, not 0"),
        (["serve"], "MODEL is missing"),
        (["serve", "model", "--grpc", "9000"], "not HOST:PORT or unix:PATH"),
        (["serve", "model", "--workers", "0"], "not a finite number of at least 1"),
        (["serve", "model", "--http", "127.0.0.1:0", "--port", "1"], "either --http"),
        (["serve", "model", "--ssl-certfile", "missing.pem"], "cannot load the TLS files"),
    ],
    ids=range(11),
)
def test_a_mistake_gets_a_message(args, words):
    status, _, err = tokenside(*args, stdin=LINES.encode())
    assert status != 0
    assert words in err
    assert "Traceback" not in err


def test_a_bad_value_in_the_environment_is_named():
    assert "TOKENSIDE_WORKERS" in failed_start("model", env={"TOKENSIDE_WORKERS": "many"})


@pytest.mark.parametrize("key", ["\n", ",", "--"])
def test_a_key_that_would_vanish_stops_the_start(key):
    assert "--api-key" in failed_start("model", env={"TOKENSIDE_API_KEY": key})


def test_a_failed_start_names_the_step_and_the_model(tmp_path):
    err = failed_start(tmp_path)
    assert f"could not start on {tmp_path}, while loading the configuration:" in err
    assert len(err[err.index("tokenside:") :].splitlines()) <= 3


def test_a_flag_that_cannot_be_honoured_is_refused():
    assert "--tool-server is refused" in failed_start(folders.SMOLLM, "--tool-server", "demo")


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("cli.main", {"grpc", "vllm", "torch", "rich", "aiohttp"}),
        ("sidecar.front.service", {"vllm", "torch", "transformers", "tokenside.providers"}),
        ("gateway.envoy.processor", {"vllm", "torch", "transformers", "tokenside.providers"}),
        ("gateway.generating", {"vllm", "torch", "transformers", "tokenside.providers"}),
        ("client", {"vllm", "torch", "transformers", "tokenside.core"}),
        ("providers.loading.environment", {"vllm"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_light_imports_stay_light(module, absent):
    code = f"import sys, tokenside.{module}; print(*sys.modules)"
    assert not absent.intersection(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )
