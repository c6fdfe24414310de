"""What a worker remembers counts truly towards `--cache-mb`."""

import json
import subprocess
import sys

from .support.folders import ROOT


def test_full_caches_hold_no_more_than_their_budget_and_not_far_less():
    command = [sys.executable, "-m", "tests.support.charges"]
    shares = json.loads(subprocess.check_output(command, cwd=ROOT, timeout=300).splitlines()[-1])
    assert len(shares) == 5
    assert {kind: share for kind, share in shares.items() if not 0.35 < share < 1} == {}
