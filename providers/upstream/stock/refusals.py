"""Turns vLLM's exceptions and error replies into `RequestError`s."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError
from vllm.entrypoints.serve import create_error_response
from vllm.entrypoints.serve.engine.protocol import ErrorInfo, ErrorResponse
from vllm.entrypoints.serve.exception_handling.handlers.validation import clean_loc_for_param

from ....core.errors import MALFORMED, Reason, RequestError
from ....core.faults import causes
from ....core.json_text import SURROGATE_MESSAGE
from ....core.requests import Json

_MOST_ERRORS = 10_000  # Each takes a kilobyte to read.
_MOST_COMPARED_ERRORS = 1000  # One wrong item of a Responses body gives 300.
_REASONS = {404: Reason.MODEL_NOT_FOUND, 422: Reason.MEDIA_FETCH_FAILED}


@contextmanager
def blaming_the_request() -> Iterator[None]:
    """Goes around code in which stock vLLM gets a client's input as it came.

    What vLLM raises there becomes a refusal. What Tokenside's own code raises passes through.
    """
    try:
        with refusing_on_panic():
            yield
    except (RequestError, MemoryError):
        raise
    except Exception as error:
        if any(map(_is_our_fault, causes(error))):
            raise
        raise from_exception(error) from error


@contextmanager
def refusing_on_panic() -> Iterator[None]:
    """The Rust code of vLLM's encoders panics on some texts, such as a megabyte of one letter."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # Each extension has its own such class.
            raise
        message = f"The model's tokenizer fails on this text ({error}). Has it an endless word?"
        raise RequestError(message, reason=Reason.UNRENDERABLE) from None


def unless_refused(result: Any) -> Any:
    """vLLM's serving classes return some refusals, and raise others."""
    if isinstance(result, ErrorResponse):
        raise _from_reply(result)
    return result


def from_validation(error: ValidationError) -> RequestError:
    """For a body that does not fit vLLM's schema."""
    if error.error_count() > _MOST_ERRORS:
        return RequestError("The body has thousands of wrong fields.", "body", kind=MALFORMED)
    field, message = _likeliest(error)
    first = error.errors(include_input=False)[0]["loc"]
    return RequestError(
        f"{field or 'body'}: {message}", clean_loc_for_param(("body", *first)), kind=MALFORMED
    )


def from_exception(error: Exception) -> RequestError:
    """For an exception that is known to be vLLM's answer to the request."""
    if isinstance(error, ValidationError):  # vLLM checks content parts only as it reads them.
        if error.error_count() > _MOST_ERRORS:
            return from_validation(error)
        field, message = _likeliest(error)
        where = "messages: a list's entry" if error.title == "ValidatorIterator" else error.title
        return RequestError(f"{where} {field}: {message}")
    if isinstance(error, ImportError):  # As for a decoder that a request's options choose.
        message = f"The server lacks a package that this request needs: {str(error)[:200]}"
        return RequestError(message, reason=Reason.UNSUPPORTED_VLLM)
    if isinstance(error, UnicodeEncodeError) or str(error).startswith("TextEncodeInput must be"):
        return RequestError(SURROGATE_MESSAGE)
    reply = create_error_response(error)
    if reply.error.code != 500:
        return _from_reply(reply)
    return RequestError(
        f"vLLM cannot render this request ({type(error).__name__}: {error}). "
        "Check its fields against the OpenAI API.",
        reason=Reason.UNRENDERABLE,
    )


def _is_our_fault(error: BaseException) -> bool:
    """vLLM and Tokenside call each other, so the one that was running last raised it.

    pydantic counts as vLLM, since it runs vLLM's models.
    """
    if isinstance(error, RequestError | ValidationError):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("tokenside", "vllm", "pydantic"):
            return package == "tokenside"
    return False


def from_error_body(body: Json, status: int) -> RequestError:
    """For the JSON of a route's refusal, in OpenAI's shape or Anthropic's."""
    error = body["error"]
    info = ErrorInfo(
        message=error["message"], type=error["type"], param=error.get("param"), code=status
    )
    return _from_reply(ErrorResponse(error=info))


def _from_reply(reply: ErrorResponse) -> RequestError:
    error = reply.error
    reason = _REASONS.get(error.code, Reason.INVALID_REQUEST)
    # Tokenside sets that variable from its own flag.
    message = error.message.replace("VLLM_MAX_IMAGE_PIXELS", "--max-image-pixels")
    if message.startswith("At most") and "--limit" not in message:
        message += " See --limit-mm-per-prompt."
    field = "use_beam_search" if message.startswith("Beam search is not") else error.param
    return RequestError(message, field, reason, status=error.code, kind=error.type)


def _likeliest(error: ValidationError) -> tuple[str, str]:
    """A field and its fault. pydantic reports a failure for each member of a union."""
    problems = (
        [
            problem
            for problem in error.errors(include_url=False)[:_MOST_COMPARED_ERRORS]
            if problem["type"] != "is_instance_of"  # No JSON is an instance of a Python class.
        ]
        or error.errors()[:1]
    )
    wrong_tags = [
        problem
        for problem in problems
        if problem["type"] == "literal_error" and problem["loc"][-1:] in (("role",), ("type",))
    ]
    wrong_members = {problem["loc"][:-1] for problem in wrong_tags}

    def is_in_a_wrong_member(place: tuple[Any, ...]) -> bool:
        return any(place[:end] in wrong_members for end in range(len(place) + 1))

    fitting = [problem for problem in problems if not is_in_a_wrong_member(problem["loc"])]
    unknown = [tag for tag in wrong_tags if not is_in_a_wrong_member(tag["loc"][:-2])]
    # The member that got furthest fits best: a list of blocks is no failed attempt at a string.
    best = max(fitting + unknown or problems, key=lambda problem: _field_of(problem).count("."))
    field, message = _field_of(best), best["msg"]
    if best in unknown:
        is_alone = sum(_field_of(tag) == field for tag in unknown) == 1
        message = f"vLLM does not take {best['input']!r:.80} here" + f". {message}" * is_alone
    return field, message


def _field_of(problem: Any) -> str:
    path = [part for part in problem["loc"] if not str(part)[:1].isupper()]  # Drops class names.
    return clean_loc_for_param(tuple(path))
