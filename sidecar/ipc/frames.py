"""What the front and a worker say to each other: a small typed head, and a body of raw bytes."""

from enum import IntEnum

import msgspec

from ...core.errors import Reason, RequestError
from ...core.requests import Adapter, DecodingRoute
from ...core.results import FilePlace, Report


class Kind(IntEnum):
    """What a job's body holds, and so what its reply's will."""

    GRPC_CHAT = 1
    GRPC_COMPLETION = 2
    GRPC_TOKENIZE = 3
    GRPC_DETOKENIZE = 4
    HTTP_CHAT = 5
    HTTP_COMPLETION = 6
    GRPC_MESSAGES = 7
    GRPC_RESPONSES = 8
    GRPC_BATCH = 9
    HTTP_MESSAGES = 10
    HTTP_RESPONSES = 11
    AUDIT = 12
    """Of the answer that the worker has kept. It has no body, and neither has its reply."""
    HTTP_TOKENIZE = 13
    HTTP_COUNT_TOKENS = 14
    HTTP_DETOKENIZE = 15
    HTTP_DERENDER_CHAT = 16
    HTTP_DERENDER_COMPLETION = 17
    HTTP_TOKENIZER_INFO = 18


DECODING_ROUTES: dict[Kind, DecodingRoute] = {
    Kind.HTTP_DETOKENIZE: "detokenize",
    Kind.HTTP_DERENDER_CHAT: "derender_chat",
    Kind.HTTP_DERENDER_COMPLETION: "derender_completion",
    Kind.HTTP_TOKENIZER_INFO: "tokenizer_info",
}

TAKE_GAPS = {
    Kind.GRPC_CHAT,
    Kind.GRPC_MESSAGES,
    Kind.GRPC_RESPONSES,
    Kind.HTTP_CHAT,
    Kind.HTTP_MESSAGES,
    Kind.HTTP_RESPONSES,
}


class Allowance(IntEnum):
    """Whether a job may do heavy work. One that needs to and may not comes back to the front."""

    NONE = 0
    UNTIL_IT_WAITS = 1
    """Once it waits for a download, another job may get the allowance."""
    FULL = 2


class _Head(msgspec.Struct, array_like=True, tag=True, gc=False):
    id: int


class Work(_Head):
    kind: Kind
    call_id: str
    """For the log."""
    id_is_given: bool = False
    """Whether the caller chose `call_id`, which then goes into the reply too."""
    switched_off: dict[str, dict[str, str]] = {}
    """By model, the fast paths that have failed an audit."""
    keep_for_audit: bool = False
    audit_of: int | None = None
    """In an audit, the `id` of the job whose answer was kept."""
    may_share: bool = False
    """Whether this job and its reply have the shared memory to themselves."""
    allowance: Allowance = Allowance.FULL
    downloads: dict[str, bytes] = {}
    """From an earlier attempt, by URL."""
    gaps: list[FilePlace] = []
    """Images that the worker holds, and that were not written to the shared memory."""


class Cancel(_Head):
    pass


class Follow(_Head):
    adapters: dict[str, list[Adapter]]
    """By model, those that the engines list."""


class Warm(_Head):
    """A worker's first frame. Its `id` is its process ID."""


class Waiting(_Head):
    """A job began, or ceased, to wait for a download."""

    waiting: bool


class Downloaded(_Head):
    size: int
    """Of all that the job's current request has fetched."""


class Heavy(_Head):
    """The job needs an allowance that it lacks, and has ended."""

    downloads: dict[str, bytes]


class SendWhole(_Head):
    """The worker cannot fill the job's gaps, and has not begun it."""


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
    report: Report
    failure: Failure | None = None
    was_heavy: bool = False
    audit_result: str = ""
    paths_at_fault: tuple[str, ...] = ()
    """The fast paths that failed an audit."""


ToWorker = Work | Cancel | Follow
ToFront = Warm | Waiting | Downloaded | Heavy | SendWhole | Done
