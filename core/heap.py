"""When Python collects garbage, and when glibc gives freed memory back to the kernel."""

import ctypes
import gc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_OBJECTS_BETWEEN_COLLECTIONS = 5000


def keep_freed_memory() -> None:
    """By default glibc gives a large body's memory back, and the next one has to fault it in."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 24 << 20)
        mallopt(_M_ARENA_MAX, 1)  # Or each of gRPC's threads would keep that much for itself.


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
