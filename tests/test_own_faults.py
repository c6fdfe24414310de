"""Faults planted in Tokenside's own code: none is blamed on the client, and fuzzers see each."""

import pytest

from tokenside.client import CallError

from .support.bodies import chat, look, picture
from .support.fuzzers import fuzz_json, fuzz_typed
from .support.pair import ROUTES
from .support.setups import on

planted = on("planted")


@planted
def test_a_fast_path_that_raises_steps_aside_and_is_logged_once(pair):
    """vLLM would call an error in its template step the request's fault."""
    with pair.faults.on("template raises"):
        for _ in range(2):
            pair.renders(chat("My secret"), aside={"template": "error"})
    assert pair.sidecar.log.count("ERROR   Fast path template failed") == 1
    assert "request_id=compare\n    Traceback" in pair.sidecar.log
    assert "\n    ValueError\n" in pair.sidecar.log
    assert "My secret" not in pair.sidecar.log


@planted
@pytest.mark.parametrize(
    ("fault", "body", "last_lines"),
    [
        ("own code raises", chat("My secret"), ("planted_faults.py", "ValueError")),
        ("connector raises", look(picture(), picture()), ("in is_at_hand", "TypeError")),
    ],
    ids=["own code", "inside vLLM's call"],
)
def test_a_fault_outside_the_fast_paths_is_internal(pair, fault, body, last_lines):
    logged, counted = len(pair.sidecar.log), ("tokenside_requests_total", "INTERNAL", "RenderChat")
    before = pair.sidecar.metrics()[counted]
    with pair.faults.on(fault):
        status, reply = pair.sidecar.post(ROUTES["chat"], body, {"x-request-id": "mine"})
        with pytest.raises(CallError, match="INTERNAL") as caught:
            pair.client.chat(body)
        failed, served = pair.client.batch([body, chat("Hi")])
    assert (status, reply["error"]["message"]) == (500, "Tokenside failed; see its log for mine.")
    assert caught.value.reason == failed.error.reason == "INTERNAL"
    assert served.prompts[0].token_ids
    assert pair.sidecar.metrics()[counted] == before + 1
    log = pair.sidecar.log[logged:]
    assert log.count("ERROR   A call failed") == 3
    assert "request_id=mine\n    Traceback" in log
    assert all(words in log for words in last_lines)
    assert "My secret" not in log
    pair.renders(body)


@planted
def test_what_makes_stock_vllm_raise_is_the_requests_fault(pair):
    logged = pair.sidecar.log
    body = {"messages": [{"role": "user", "content": "Hi"}], "structured_outputs": 5}
    assert pair.stock.post(ROUTES["chat"], body)[0] == 500
    with pytest.raises(CallError, match="INVALID_ARGUMENT") as caught:
        pair.client.chat(body)
    assert caught.value.reason == "UNRENDERABLE"
    assert pair.sidecar.log == logged


@planted
@pytest.mark.parametrize("fuzz", [fuzz_json, fuzz_typed])
@pytest.mark.parametrize("fault", ["wrong tokens", "template raises"])
def test_the_fuzzers_catch_a_fault_in_a_fast_path(pair, fuzz, fault):
    assert fuzz(pair, 60)
    with pair.faults.on(fault), pytest.raises((AssertionError, ExceptionGroup)):
        fuzz(pair, 60)
