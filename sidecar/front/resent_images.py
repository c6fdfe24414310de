"""Finds the images of a body that a worker holds, so that they need not be sent to it again.

It compares their bytes with those of the conversation's last body. That costs the front what
copying them would, and saves the worker copying, decoding and comparing them.
"""

from collections.abc import Hashable
from typing import NamedTuple

from cachetools import LRUCache

from ...core.json_text import likely_salt
from ...core.results import FilePlace, Report
from ..ipc.channel import SHARED_BYTES, SMALLEST_SHARED_BYTES
from ..ipc.frames import TAKE_GAPS
from .backlog import Job

_OPENING_BYTES = 32


class _Sent(NamedTuple):
    body: bytes
    places: list[FilePlace]


class ResentImages:
    """For one worker."""

    def __init__(self, budget_bytes: int) -> None:
        self._last = LRUCache[Hashable, _Sent](budget_bytes, lambda sent: len(sent.body))

    def remember(self, job: Job, report: Report) -> None:
        if report.held_files and _may_have_gaps(job) and len(job.body) <= self._last.maxsize:
            self._last[job.conversation, report.salt] = _Sent(job.body, report.held_files)

    def find(self, job: Job) -> list[FilePlace]:
        """Their places in the job's body, in order. Some may have moved, or been dropped."""
        if not (_may_have_gaps(job) and self._last):
            return []
        if (last := self._last.pop((job.conversation, likely_salt(job.body)), None)) is None:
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


def _may_have_gaps(job: Job) -> bool:
    return SMALLEST_SHARED_BYTES <= len(job.body) <= SHARED_BYTES and job.work.kind in TAKE_GAPS
