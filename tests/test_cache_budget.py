"""What a worker remembers counts truly towards `--cache-mb`."""

import json

import pytest

from .support.processes import run_forked

OWN_ENCODERS = [
    pytest.param(name, marks=pytest.mark.families) for name in ("deepseek-v4", "gpt-oss", "mistral")
]


@pytest.mark.parametrize("setup", ["qwen3", *OWN_ENCODERS])
@pytest.mark.families
def test_full_caches_hold_no_more_than_their_budget_and_not_far_less(setup):
    status, output = run_forked("-m", "tests.support.charges", setup)
    assert status == 0, output
    shares = json.loads(output.splitlines()[-1])
    assert 0 < shares.pop("new settings") < 1
    assert len(shares) >= 5
    assert {kind: share for kind, share in shares.items() if not 0.35 < share < 1} == {}
