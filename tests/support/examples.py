"""How many examples a property test tries."""

import os


def examples(usual):
    """`make test-long` multiplies the usual number, which keeps a run short."""
    return usual * int(os.environ.get("EXAMPLES_TIMES", "1"))
