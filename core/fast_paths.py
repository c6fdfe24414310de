"""The names of the fast paths, and how one declines a request."""

FAST_PATHS = (
    "inline",
    "tokenizer",
    "reply",
    "template",
    "history",
    "image_layout",
    "video_layout",
    "audio_layout",
    "block_hashes",
)
ALL_PATHS = frozenset(FAST_PATHS)
LAYOUT_PATHS = {"image": "image_layout", "video": "video_layout", "audio": "audio_layout"}
"""By modality."""


def with_dependents(paths_off: dict[str, str]) -> dict[str, str]:
    """Takes and gives reasons. All but `tokenizer` need `inline`, and `history` needs `reply`."""
    if "inline" in paths_off:
        return dict.fromkeys(ALL_PATHS - {"tokenizer"}, paths_off["inline"]) | paths_off
    return {"history": paths_off["reply"]} | paths_off if "reply" in paths_off else paths_off


class StepAside(Exception):
    """A fast path is not sure of the exact answer.

    For a request, the argument is a label for the metrics. At start, it is a reason for people.
    """
