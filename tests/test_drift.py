"""`tokenside verify`."""

import json
import re

import pytest

from tokenside.providers.upstream.version import at_least

from .support.bodies import chat, look, picture
from .support.processes import Sidecar, free_port, tokenside, wait_for
from .support.setups import SETUPS, Repeat, on
from .support.stock import Stock


def verify(sidecar, stock, *bodies):
    file = ["-"] if bodies else []
    servers = ["--server", sidecar.address, "--vllm", f"http://127.0.0.1:{stock.port}/v1"]
    return tokenside("verify", *file, *servers, stdin=json.dumps(bodies).encode())


@on("qwen2.5-vl", "mistral")
def test_verify_passes_on_equal_settings(pair):
    summary = "8 same" if pair.name == "qwen2.5-vl" else "6 same, 1 refused by both"
    status, out, _ = verify(pair.sidecar, pair.stock)
    assert (status, out) == (0, summary + "\n")


@on("qwen2.5-vl")
def test_verify_does_not_pass_on_nothing(pair):
    status, out, err = verify(pair.sidecar, pair.stock, chat("Hi", model="other"))
    assert (status, out) == (1, "1 refused by both\n")
    assert "nothing is verified" in err
    status, out, err = verify(pair.sidecar, pair.stock, chat("Hi"), chat("Hi", model="other"))
    assert (status, out) == (1, "1 same, 1 refused by both\n")
    assert "item 2: refused by both: The model `other` does not exist" in err
    status, out, _ = verify(pair.sidecar, pair.stock, {"text": "Hi"}, chat("Hi"))
    assert (status, out) == (1, "1 unreadable, 1 same\n")
    _, _, err = tokenside(
        "verify", "--server", pair.sidecar.address, "--vllm", f"127.0.0.1:{free_port()}"
    )
    assert "no answer from vLLM" in err


@on("qwen2.5-vl")
def test_verify_names_the_setting_at_fault(pair):
    flags = ["--mm-processor-kwargs", '{"max_pixels": 50176}', "--served-model-name", "engine"]
    flags += ["--chat-template-content-format", "string"]
    with Stock(pair.model + "/", *flags) as other:
        parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
        bodies = [chat("Hi"), chat(parts), look(picture((900, 900))), chat("Hi", model="engine")]
        bodies.append(chat([look(picture())["messages"][0]["content"][0]]))
        status, out, _ = verify(pair.sidecar, other, *bodies)
    if at_least(0, 36):
        fingerprints, _, out = out.partition("\n\n")
        assert fingerprints.startswith("The render fingerprints differ in ")
        assert "--chat-template-content-format, " in fingerprints
    _, format_, processor, name, hashes, summary = ("\n\n" + out).split("\n\n")
    assert (status, summary) == (1, "1 same, 4 different\n")
    assert re.search(r"One⟦\d+ Two⟧<\|im_end\|>", format_)
    assert "--chat-template-content-format" in format_
    assert "--mm-processor-kwargs" in processor
    assert "only the sidecar refuses it" in name
    assert f"--hash-model {pair.model}/" in hashes


@on("qwen2.5-vl")
@pytest.mark.skipif(not at_least(0, 35), reason="an older vLLM lacks one of the routes")
def test_verify_sends_each_api_to_its_own_route(pair):
    claude = {"model": pair.model, "max_tokens": 9, "system": "Be brief.", **chat("Hi")}
    assert verify(pair.sidecar, pair.stock, claude, {"input": "Hi"})[:2] == (0, "2 same\n")
    assert "POST /v1/messages/render" in pair.stock.log
    assert "POST /v1/responses/render" in pair.stock.log


@on(Repeat("qwen3"))
def test_a_sidecar_notices_an_engine_that_differs(pair):
    url, flags = f"http://127.0.0.1:{pair.stock.port}", SETUPS[pair.name][1]
    unused = ("--default-chat-template-kwargs", '{"enable_thinking": false, "unused": true}')

    def differs(sidecar):
        keys = [("tokenside_engine_differs", url, what) for what in ("version", "fingerprint")]
        wait_for(lambda: keys[1] in sidecar.metrics())
        return [sidecar.metrics()[key] for key in keys]

    with Sidecar(pair.model, *flags, "--lora-from", url) as alike:
        assert differs(alike) == [0, 0]
        assert "may render other tokens" not in alike.log
    if at_least(0, 36):
        with Sidecar(pair.model, *flags, *unused, "--lora-from", url) as other:
            assert differs(other) == [0, 1]
            assert " differs in --default-chat-template-kwargs" in other.log
            status, out, _ = verify(other, pair.stock, chat("Hi"))
        assert status == 1
        assert (
            out == "The render fingerprints differ in --default-chat-template-kwargs.\n\n1 same\n"
        )
