"""Broken requests get stock vLLM's answer, and break nothing."""

import pytest

from .support.examples import examples
from .support.fuzzers import fuzz_json, fuzz_typed
from .support.setups import on


@on("qwen2.5-vl")
@pytest.mark.parametrize(
    ("fuzz", "count", "rendered"), [(fuzz_json, 240, 20), (fuzz_typed, 60, 12)]
)
def test_fuzzed_requests_get_stocks_answer_end_no_worker_and_log_no_error(
    pair, fuzz, count, rendered
):
    workers, logged = pair.sidecar.workers(), len(pair.sidecar.log)
    assert fuzz(pair, examples(count)) > examples(rendered)
    assert pair.sidecar.workers() == workers != []
    assert "ERROR" not in pair.sidecar.log[logged:]
