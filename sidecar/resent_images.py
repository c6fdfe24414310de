"""Finds the images of a body that a worker holds, so that they need not be sent to it again.

It compares their bytes with those of the conversation's last body. That costs the front what
copying them would, and saves the worker copying, decoding and comparing them.
"""

from collections.abc import Hashable
from typing import NamedTuple

from cachetools import LRUCache

from ..core.json_text import likely_salt
from ..core.results import FilePlace
from .backlog import Job
from .frames import SHARED_BYTES

_OPENING_BYTES = 32


class _Sent(NamedTuple):
    body: bytes
    places: list[FilePlace]


class ResentImages:
    """For one worker."""

    def __init__(self, budget_bytes: int) -> None:
        self._last = LRUCache[Hashable, _Sent](budget_bytes, lambda sent: len(sent.body))

    def remember(self, job: Job, places: list[FilePlace]) -> None:
        if places and len(job.body) <= min(self._last.maxsize, SHARED_BYTES):
            self._last[_key(job)] = _Sent(job.body, places)

    def find(self, job: Job) -> list[FilePlace]:
        """Their places in the job's body, in order. Some may have moved, or been dropped."""
        if not (self._last and len(job.body) <= SHARED_BYTES):
            return []
        if (last := self._last.pop(_key(job), None)) is None:
            return []
        found, at, earlier = [], 0, memoryview(last.body)
        for start, size, number in last.places:
            quoted = earlier[start - 1 : start + size + 1]
            if (at := job.body.find(quoted[:_OPENING_BYTES], at)) < 0:
                break
            if job.body.startswith(quoted, at):
                found.append((at + 1, size, number))
                at += len(quoted)
        return found


def _key(job: Job) -> Hashable:
    return job.conversation, likely_salt(job.body)
