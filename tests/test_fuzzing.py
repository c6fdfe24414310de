"""Broken requests get stock vLLM's answer, and break nothing."""

from .support.fuzzers import fuzz_json, fuzz_typed
from .support.pair import on


@on("qwen2.5-vl")
def test_fuzzed_json(pair):
    assert fuzz_json(pair, 600) > 50


@on("qwen2.5-vl")
def test_fuzzed_typed_requests(pair):
    assert fuzz_typed(pair, 120) > 25


@on("qwen2.5-vl")
def test_nothing_so_far_ended_a_worker_or_logged_an_error(pair):
    metrics = pair.sidecar.metrics()
    assert not [key for key in metrics if key[0] == "tokenside_worker_restarts_total"]
    assert "ERROR" not in pair.sidecar.log
