"""The Go and TypeScript examples against a live sidecar. `make clients` builds and runs them."""

import json
import os
import random
import subprocess
import sys
from base64 import b64encode

import pytest
from PIL import Image

from .support import folders
from .support.folders import ROOT
from .support.processes import Sidecar, wait_for

EXAMPLES = {
    "go": [ROOT / ".cache/go/example"],
    "typescript": ["node", ROOT / "examples/typescript/dist/main.js"],
}
each_example = pytest.mark.parametrize("language", EXAMPLES)


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    socket = f"unix:{tmp_path_factory.mktemp('run')}/render.sock"
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--grpc", socket]
    with Sidecar(folders.model("qwen3-vl"), *flags) as running:
        running.addresses = {"tcp": running.address, "unix": socket}
        yield running


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    path = tmp_path_factory.mktemp("images") / "noise.png"
    Image.frombytes("RGB", (1920, 1080), random.Random(0).randbytes(1920 * 1080 * 3)).save(path)
    assert path.stat().st_size > 4 << 20, "the reply must pass gRPC's default limit"
    return path


def run(language, address, image):
    command = [*EXAMPLES[language], address, image]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def openai_body(image):
    url = f"data:image/png;base64,{b64encode(image.read_bytes()).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What will the weather be here tomorrow?"},
    ]
    function = {
        "name": "forecast",
        "description": "The weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    }
    return {
        "messages": [{"role": "user", "content": content}],
        "tools": [{"type": "function", "function": function}],
    }


@each_example
@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_tokens_and_spans_are_pythons(sidecar, image, language, transport):
    expected = sidecar.client.chat(openai_body(image), return_text=True)
    assert '"forecast"' in expected.text, "the template must print the tools"
    (feature,) = expected.features
    span = {"hash": feature.hash, "offset": feature.offset, "length": feature.length}

    done = run(language, sidecar.addresses[transport], image)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "token_ids": list(expected.token_ids),
        "images": [span | {"bytes": image.stat().st_size}],
    }


@pytest.mark.parametrize(
    ("language", "start"), [("go", "InvalidArgument ("), ("typescript", "INVALID_ARGUMENT: ")]
)
def test_a_refusal_is_reported(sidecar, tmp_path, language, start):
    (tmp_path / "notes.txt").write_text("not an image")
    done = run(language, sidecar.address, tmp_path / "notes.txt")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(start)


@each_example
def test_a_missing_server_is_reported(tmp_path, image, language):
    done = run(language, f"unix:{tmp_path}/none.sock", image)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.lower().startswith("unavailable: ")


@each_example
def test_a_replica_that_is_still_starting_gets_no_call(sidecar, image, language):
    """Go has no address for a list, so it shows that it takes the replica for unhealthy."""
    starting = Sidecar(folders.model("qwen3-vl"))
    try:
        wait_for(lambda: starting.health() == 503)
        wait_for(lambda: starting.processes()[1:])[0].suspend()
        if language == "go":
            assert "NOT_READY" not in run(language, starting.address, image).stderr
            assert not [key for key in starting.metrics() if "RenderChat" in key]
        else:
            pool = f"ipv4:{starting.address},{sidecar.address}"
            assert [run(language, pool, image).stderr for _ in range(6)] == [""] * 6
    finally:
        starting.stop()


def test_the_generated_python_works_without_tokenside(sidecar):
    generated = ROOT / ".cache/generated-python"
    program = f"""
import grpc
from tokenside.v1 import render_pb2, render_pb2_grpc
assert render_pb2.__file__.startswith({str(generated)!r})
stub = render_pb2_grpc.RenderServiceStub(grpc.insecure_channel({sidecar.address!r}))
print(list(stub.Tokenize(render_pb2.TokenizeRequest(text="Hello, world"), timeout=10).token_ids))
"""
    environment = os.environ | {"PYTHONPATH": str(generated)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, timeout=60)
    assert json.loads(printed) == sidecar.client.tokenize("Hello, world")
