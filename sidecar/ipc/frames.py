"""What the front and a worker say to each other: a small typed head, and a body of raw bytes."""

from enum import IntEnum

import msgspec

from ...core.errors import Reason, RequestError
from ...core.requests import Adapter
from ...core.results import Report

Body = bytes | memoryview
"""A memoryview points into the shared memory, so copy it to keep it after its job has ended."""


class Allowance(IntEnum):
    """Whether a job may do heavy work. One that needs to and may not comes back to the front."""

    NONE = 0
    UNTIL_IT_WAITS = 1
    """Once it waits for a download, another job may get the allowance."""
    FULL = 2


class _Head(msgspec.Struct, array_like=True, tag=True, gc=False):
    id: int


class Work(_Head):
    """A job for a worker. The frame's body is the request, as the client sent it."""

    route: str
    """A key of `ROUTES`. Empty for an audit, which has no body."""
    call_id: str
    """The call's ID in the log."""
    id_is_given: bool = False
    """Whether the caller chose `call_id`, which then goes into the reply too."""
    switched_off: dict[str, dict[str, str]] = {}
    """By model, the fast paths that have failed an audit."""
    keep_for_audit: bool = False
    audit_of: int | None = None
    """In an audit, the `id` of the job whose answer was kept."""
    allowance: Allowance = Allowance.FULL
    downloads: dict[str, bytes] = {}
    """The files that an earlier attempt at the job has fetched, by URL."""


class Cancel(_Head):
    pass


class Follow(_Head):
    adapters: dict[str, list[Adapter]]
    """The adapters that the engines list, by model."""


class Warm(_Head):
    """A worker's first frame. Its `id` is its process ID."""


class Waiting(_Head):
    """A job began, or ceased, to wait for a download."""

    waiting: bool


class Downloaded(_Head):
    size: int
    """The bytes that the job's current request has fetched so far."""


class Heavy(_Head):
    """The job needs an allowance that it lacks, and has ended."""

    downloads: dict[str, bytes]


class Failure(msgspec.Struct, array_like=True, gc=False):
    message: str
    field: str | None
    reason: Reason
    status: int
    kind: str | None

    @classmethod
    def of(cls, error: RequestError) -> "Failure":
        return cls(error.message, error.field, error.reason, error.status, error.kind)

    def error(self) -> RequestError:
        return RequestError(
            self.message, self.field, self.reason, status=self.status, kind=self.kind
        )


class Done(_Head):
    """A job has ended. The frame's body is the reply, as the client is to get it."""

    report: Report
    failure: Failure | None = None
    was_heavy: bool = False
    audit_result: str = ""
    paths_at_fault: tuple[str, ...] = ()
    """The fast paths that failed an audit."""


ToWorker = Work | Cancel | Follow
ToFront = Warm | Waiting | Downloaded | Heavy | Done
