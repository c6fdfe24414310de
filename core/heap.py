"""When Python collects garbage, and when glibc gives freed memory back to the kernel."""

import ctypes
import gc

from .settings import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OBJECTS_BETWEEN_COLLECTIONS = 5000


def keep_freed_memory() -> None:
    """glibc gives each buffer of over 128 KB back to the kernel, and faults the next one in anew.

    Those faults were a third of the CPU time of a request with an image.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 16 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 48 * MIB)


def release_freed_memory() -> None:
    """Call after loading, which frees far more than any request will need again."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def settle_heap() -> None:
    """Call once a process is warm, so that no collection walks its modules again.

    At Python's default pace, collections also walk what is remembered of requests too often.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    release_freed_memory()
