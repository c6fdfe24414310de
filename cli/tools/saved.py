"""Reads the requests of a file, in any of the formats of `formats/`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from io import BufferedReader
from itertools import chain

from ...core.errors import FatalError
from ...core.requests import Api, Json
from .formats import har, litellm
from .formats.json_values import Found, json_objects
from .formats.record import REQUEST_KEYS, BadRecord, Record
from .formats.wrappers import WRAPPER_KEYS, unwrap, values_at


@dataclass(frozen=True, slots=True)
class Place:
    file: str
    line: int = -1
    """In a HAR file, the number of the entry."""
    item: int = 1
    """Counts from 1 among the requests that begin on that line."""
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.file}, {self.in_file}" if self.line >= 0 else self.file

    @property
    def in_file(self) -> str:
        return f"{self.unit} {self.line}" + f", item {self.item}" * (self.item > 1)


@dataclass(frozen=True, slots=True)
class Saved:
    place: Place
    body: Json
    api: Api
    number: int = 0
    """Its rank in the file, from 1. What cannot be read has a rank too."""
    custom_id: object = None
    characters: int = 0
    logged_tokens: int = 0
    left_out: str = ""

    def with_body(self, body: Json) -> "Saved":
        return replace(self, body=body)

    def with_fields(self, **fields: object) -> "Saved":
        return replace(self, body=self.body | fields)


@dataclass(frozen=True, slots=True)
class Unreadable:
    place: Place
    problem: str
    number: int
    custom_id: object = None


@dataclass(frozen=True, slots=True)
class Reading:
    """The flags that say how to read a file."""

    api: Api | None = None
    body_path: str | None = None
    map_model: Sequence[tuple[str, str]] = ()


class SavedFile:
    """Can be read once. `name` is a path, or "-" for standard input."""

    def __init__(self, name: str, reading: Reading) -> None:
        self.label, self._reading = "standard input" if name == "-" else name, reading
        self._path = [key for key in (reading.body_path or "").split(".") if key]
        self._record_keys = {*REQUEST_KEYS, *WRAPPER_KEYS, *self._path[:1]}
        self._bytes_read = self._har_entries = self._count = 0
        try:
            self._file: BufferedReader = open(0 if name == "-" else name, "rb")  # noqa: SIM115
            self.size = os.fstat(self._file.fileno()).st_size if self._file.seekable() else None
            requests = self._requests()
            first = next(requests, None)  # Before a model is loaded for nothing.
        except OSError as error:
            raise FatalError(f"cannot read {self.label}: {error.strerror}") from None
        if first is None:
            raise FatalError(f"{self.label} holds no request")
        self._all = chain([first], requests)

    @property
    def bytes_read(self) -> int:
        with suppress(OSError, ValueError):  # It is a pipe, or has been read to its end.
            self._bytes_read = self._file.tell()
        return self._bytes_read

    def __iter__(self) -> Iterator[Saved | Unreadable]:
        return self._all

    def _requests(self) -> Iterator[Saved | Unreadable]:
        last = Place(self.label)
        for found in json_objects(self._file, self._is_record):
            records, may_be_cut = self._records_in(found), litellm.may_be_cut(found.text)
            for entry, record in records:
                item = last.item + 1 if (last.unit, last.line) == ("line", found.line) else 1
                last = (
                    Place(self.label, entry, 1, "entry")
                    if entry
                    else Place(self.label, found.line, item)
                )
                self._count += 1
                yield self._request(record, last, may_be_cut, len(found.text) // len(records))

    def _records_in(self, found: Found) -> list[tuple[int, Json | str]]:
        """Each with its number if it is an archive's entry, else 0. A text tells what is wrong."""
        if isinstance(found.value, str):
            return [(0, found.value)]
        if self._path:
            missing = f"it has no JSON object at --body-path {self._reading.body_path}"
            values = list(values_at(found.value, self._path)) or [None]
            return [(0, one if isinstance(one, dict) else missing) for one in values]
        if (entries := har.entries_of(found.value)) is None:
            return [(0, found.value)]
        before, self._har_entries = self._har_entries, self._har_entries + len(entries)
        return [(before + number, entry) for number, entry in har.requests_among(entries)]

    def _request(
        self, given: Json | str, place: Place, may_be_cut: bool, characters: int
    ) -> Saved | Unreadable:
        if isinstance(given, str):
            return Unreadable(place, given, self._count)
        custom_id = given.get("custom_id")
        try:
            is_as_it_is = (self._reading.body_path or "").endswith(".")
            record = Record(given) if is_as_it_is else unwrap(given, self._path)
            if may_be_cut and not is_as_it_is:
                litellm.check_is_whole(record.body)
            api = record.api or _api_of(record.body, self._reading.api)
        except BadRecord as error:
            return Unreadable(place, str(error), self._count, custom_id)
        facts = characters, record.logged_tokens, record.left_out
        return Saved(place, self._with_mapped_name(record), api, self._count, custom_id, *facts)

    def _with_mapped_name(self, record: Record) -> Json:
        names = [str(name or "") for name in (record.body.get("model"), *record.other_names)]
        for logged, served in self._reading.map_model:
            if any(name == logged or fnmatchcase(name, logged) for name in names):
                return record.body | {"model": served}
        return record.body

    def _is_record(self, value: Json) -> bool:
        """A tool call or a message, which may have some of these keys too, is none."""
        return value.keys().isdisjoint(("type", "role")) and not self._record_keys.isdisjoint(value)


def _api_of(body: Json, if_unclear: Api | None) -> Api:
    from ...client.api_shapes import NoRequest, UnclearApi, api_of  # With it comes gRPC.

    try:
        api = api_of(body, if_unclear)
    except UnclearApi as error:
        raise BadRecord(f"its API is unclear: {error}. Give --api chat or --api messages") from None
    except NoRequest as error:
        raise BadRecord(f"{error}. If it is wrapped, give --body-path") from None
    if api == "responses" != if_unclear and _asks_for_embeddings(body):
        raise BadRecord("it asks for embeddings, which are not supported")
    return api


def _asks_for_embeddings(body: Json) -> bool:
    """With one text and no options, only the model's name tells it from a Responses request."""
    given = body["input"]
    is_texts_or_ids = isinstance(given, list) and any(not isinstance(one, dict) for one in given)
    is_named_so = (
        body.keys() <= {"model", "input", "user"} and "embed" in str(body.get("model")).lower()
    )
    return (
        is_texts_or_ids
        or is_named_so
        or not body.keys().isdisjoint(("encoding_format", "dimensions"))
    )
