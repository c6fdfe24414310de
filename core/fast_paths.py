"""The names of the fast paths, and how one declines a request."""

FAST_PATHS = ("inline", "tokenizer", "reply", "template", "history", "image_layout")
"""The others run only inside `inline`."""


class StepAside(Exception):
    """A fast path is not sure of the exact answer.

    For a request, the argument is a label for the metrics. At start, it is a reason for people.
    """
