"""Saved requests: bare bodies of any API, and the lines of OpenAI's and Anthropic's batch files."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from io import BufferedReader
from itertools import chain

from ...core.errors import FatalError, printable, shorten
from ...core.requests import Api, Json
from .json_values import Found, json_objects

_ROUTE_ENDS: dict[str, Api] = {
    "/chat/completions": "chat",
    "/completions": "completion",
    "/messages": "messages",
    "/responses": "responses",
}
# Their bodies have an `input` or a `prompt` too.
_OTHER_ROUTES = re.compile("embed|rerank|score|pooling|classify|moderations|audio|images|tokenize")
_REQUEST_KEYS = ("messages", "prompt", "input")


class _BadRecord(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class Saved:
    where: str
    body: Json
    api: Api
    line: int = 0
    number: int = 0
    """Its place in the file, from 1. What cannot be read has a place too."""
    custom_id: object = None
    characters: int = 0

    def with_body(self, body: Json) -> "Saved":
        return replace(self, body=body)

    def with_fields(self, **fields: object) -> "Saved":
        return replace(self, body=self.body | fields)


@dataclass(frozen=True, slots=True)
class Unreadable:
    where: str
    problem: str
    line: int
    number: int
    custom_id: object = None


class SavedFile:
    """Can be read once. `name` is a path, or "-" for standard input."""

    def __init__(self, name: str, if_unclear: Api | None) -> None:
        self.label, self._if_unclear = "standard input" if name == "-" else name, if_unclear
        try:
            self._file: BufferedReader = open(0 if name == "-" else name, "rb")  # noqa: SIM115
            self.size = os.fstat(self._file.fileno()).st_size if self._file.seekable() else None
            found = json_objects(self._file, _is_record)
            first = next(found, None)  # Before a model is loaded for nothing.
        except OSError as error:
            raise FatalError(f"cannot read {self.label}: {error.strerror}") from None
        if first is None:
            raise FatalError(f"{self.label} holds no request")
        self._found = chain([first], found)
        self._bytes_read = 0

    @property
    def bytes_read(self) -> int:
        with suppress(OSError, ValueError):  # It is a pipe, or has been read to its end.
            self._bytes_read = self._file.tell()
        return self._bytes_read

    def __iter__(self) -> Iterator[Saved | Unreadable]:
        for number, found in enumerate(self._found, 1):
            yield self._request(found, number)

    def _request(self, found: Found, number: int) -> Saved | Unreadable:
        from ...client.api_shapes import NoRequest, UnclearApi, api_of  # With it comes gRPC.

        where = f"{self.label}, line {found.line}" + f", item {found.item}" * (found.item > 1)
        if isinstance(found.value, str):
            return Unreadable(where, found.value, found.line, number)
        custom_id = found.value.get("custom_id")
        try:
            body, api = _unwrap(found.value)
            api = api or api_of(body, self._if_unclear)
        except UnclearApi as error:
            problem = f"its API is unclear: {error}. Give --api chat or --api messages"
            return Unreadable(where, problem, found.line, number, custom_id)
        except (NoRequest, _BadRecord) as error:
            return Unreadable(where, str(error), found.line, number, custom_id)
        return Saved(where, body, api, found.line, number, custom_id, found.characters)


def report(request: Saved | Unreadable, problem: object) -> None:
    print(printable(f"{request.where}: {problem}"), file=sys.stderr)


def _is_record(value: Json) -> bool:
    """A tool call or a message, which may have some of these keys too, is none."""
    keys = value.keys()
    return keys.isdisjoint(("type", "role")) and not keys.isdisjoint(
        (*_REQUEST_KEYS, "body", "params")
    )


def _unwrap(record: Json) -> tuple[Json, Api | None]:
    api: Api | None
    if "body" in record and ("url" in record or record.keys().isdisjoint(_REQUEST_KEYS)):
        body, api = record["body"], _api_at(str(record.get("url")))
    elif "params" in record and "custom_id" in record:
        body, api = record["params"], "messages"
    else:
        return record, None
    if isinstance(body, str):  # As an access log keeps it.
        with suppress(ValueError, RecursionError):
            body = json.loads(body)
    if not isinstance(body, dict):
        raise _BadRecord("its body is not a JSON object")
    return body, api


def _api_at(url: str) -> Api | None:
    path = url.partition("?")[0].rstrip("/").removesuffix("/render").removesuffix("/count_tokens")
    for end, api in _ROUTE_ENDS.items():
        if path.endswith(end):
            return api
    if _OTHER_ROUTES.search("/".join(path.split("/")[-2:])):
        raise _BadRecord(f"{shorten(url, 100)} is no route that generates text")
    return None
