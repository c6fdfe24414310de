"""When Python collects garbage, and when glibc gives freed memory back to the kernel."""

import ctypes
import gc

_OBJECTS_BETWEEN_COLLECTIONS = 5000


def release_freed_memory() -> None:
    """Call after loading, which frees far more than any request will need again."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def freeze_heap() -> None:
    """Call once a process is warm, so that no collection walks its modules again.

    At Python's default pace, collections also walk what is remembered of requests too often.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    release_freed_memory()
