"""Keeps a log's requests on disk, each distinct message once, to look at earlier ones again."""

import json
import os
import pickle
from array import array
from dataclasses import replace
from typing import IO, Any

from xxhash import xxh3_64_intdigest

from ..saved import Saved
from .changes import CONVERSATION_KEYS
from .prompts import Lineage

Place = tuple[int, int]
_MOST_REMEMBERED_PARTS = 200_000
_encode = json.JSONEncoder(check_circular=False).encode


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        """`file` is empty, and only this process can write to it."""
        self._file, self._size = file, 0
        self._places: dict[int, Place] = {}
        self._records = array("q")

    def add(self, request: Saved, lineage: Lineage) -> None:
        if len(self._places) > _MOST_REMEMBERED_PARTS:
            self._places.clear()
        places = {key: self._store(key, value) for key, value in request.body.items()}
        self._records.extend(self._write(pickle.dumps((replace(request, body=places), lineage))))

    def __len__(self) -> int:
        return len(self._records) // 2

    def __getitem__(self, number: int) -> tuple[Saved, Lineage]:
        self._file.flush()
        request, lineage = pickle.loads(self._read(*self._records[2 * number : 2 * number + 2]))
        body = {key: self._load(places) for key, places in request.body.items()}
        return request.with_body(body), lineage

    def _store(self, key: str, value: Any) -> Place | list[Place]:
        if key in CONVERSATION_KEYS and isinstance(value, list):
            return [self._place_of(item) for item in value]
        return self._place_of(value)

    def _place_of(self, part: Any) -> Place:
        data = _encode(part).encode()
        if (place := self._places.get(digest := xxh3_64_intdigest(data))) is None:
            place = self._places[digest] = self._write(data)
        return place

    def _load(self, places: Place | list[Place]) -> Any:
        if isinstance(places, list):
            return json.loads(b"[" + b",".join([self._read(*place) for place in places]) + b"]")
        return json.loads(self._read(*places))

    def _write(self, data: bytes) -> Place:
        place = self._size, self._file.write(data)
        self._size += len(data)
        return place

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)
