"""The `tokenside` command, as a person runs it."""

import json
import subprocess
import sys

import pytest

from tokenside.cli.saved import read_saved
from tokenside.core.errors import FatalError

from .support import folders
from .support.bodies import chat, look, picture
from .support.pair import on
from .support.processes import free_port, tokenside

ONE, TWO = chat("Café 漢"), {"prompt": "Two"}
LINES = f"{json.dumps(ONE, ensure_ascii=False)}\n{json.dumps(TWO)}\n"


def serve(*args, env=None):
    return tokenside("serve", *args, "--grpc", "127.0.0.1:0", "--http", "off", env=env)


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode(),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("utf-16-le"),
        LINES.encode("utf-16-be"),
        LINES.replace("\n", "\r\n\r\n  ").encode(),
        LINES.replace("\n", "\r").encode(),
        b"".join(line.encode("utf-8-sig") for line in LINES.splitlines()),
        json.dumps([ONE, TWO], indent=2).encode(),
        (json.dumps(ONE, indent=2) + json.dumps({"url": "/v1/completions", "body": TWO})).encode(),
    ],
    ids=range(10),
)
def test_files_as_people_save_them(tmp_path, data):
    (tmp_path / "saved").write_bytes(data)
    requests = read_saved(str(tmp_path / "saved"))
    assert [(one.api, one.body) for one in requests] == [("chat", ONE), ("completion", TWO)]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\n \n", "holds no request"),
        (LINES.encode() + b'{"prompt": }', "line 3, column 12: not valid JSON"),
        (b'\n{"prompt": "Caf\xe9"}', "line 2: not UTF-8"),
        (b'[{"prompt": "a"}, 5]', "line 1, item 2: a request is an object"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, data, words):
    (tmp_path / "saved").write_bytes(data)
    with pytest.raises(FatalError, match=words):
        read_saved(str(tmp_path / "saved"))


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


@on("smollm2")
def test_render_loads_a_model_and_prints_json(pair, tmp_path):
    (tmp_path / "saved").write_text(json.dumps([ONE | {"model": "in-production"}, TWO]))
    status, out, err = tokenside("render", tmp_path / "saved", "--model", pair.model, "--json")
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
        (["serve"], "MODEL is missing"),
        (["serve", "model", "--grpc", "9000"], "not HOST:PORT or unix:PATH"),
        (["serve", "model", "--workers", "0"], "not at least 1"),
        (["serve", "model", "--http", "127.0.0.1:0", "--port", "1"], "either --http"),
        (["serve", "model", "--ssl-certfile", "missing.pem"], "cannot load the TLS files"),
    ],
    ids=range(8),
)
def test_a_mistake_gets_a_message(args, words):
    status, _, err = tokenside(*args, stdin=LINES.encode())
    assert status != 0
    assert words in err
    assert "Traceback" not in err


def test_a_bad_value_in_the_environment_is_named():
    assert "TOKENSIDE_WORKERS" in serve("model", env={"TOKENSIDE_WORKERS": "many"})[2]


def test_a_failed_start_names_the_step_and_the_model(tmp_path):
    status, _, err = tokenside("render", "--model", tmp_path, stdin=LINES.encode())
    assert status == 1
    assert f"could not start on {tmp_path}, while loading the configuration:" in err
    assert len(err[err.index("tokenside:") :].splitlines()) <= 3


def test_a_flag_that_cannot_be_honoured_is_refused():
    status, _, err = serve(folders.SMOLLM, "--tool-server", "demo")
    assert status == 1
    assert "--tool-server is refused" in err


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("cli.main", {"grpc", "vllm", "torch", "rich", "aiohttp"}),
        ("sidecar.service", {"vllm", "torch", "transformers", "tokenside.providers"}),
        ("gateway.service", {"vllm", "torch", "transformers", "tokenside.providers"}),
        ("client", {"vllm", "torch", "transformers"}),
        ("providers.loading.environment", {"vllm"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_light_imports_stay_light(module, absent):
    code = f"import sys, tokenside.{module}; print(*sys.modules)"
    assert not absent.intersection(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )
