"""A client's request body, and the two changes that may be made to it."""

import json
import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tokenside.v1.prompt_pb2 import RenderedPrompt

from ...core.errors import Reason, RequestError
from ...core.json_text import write_ids
from ...core.limits import check_json_values, may_have_too_many_values
from ...core.requests import Api
from ...core.settings import Limits
from .json_object import JsonObject

_TRANSFER, _IDS = "kv_transfer_params", "prompt_token_ids"
_ESCAPED_LETTER = re.compile(rb"\\u00[5-7]")
_IDS_IN_ANY_SPELLING = re.compile("".join(rf"(?:{c}|\\u00(?i:{ord(c):x}))" for c in _IDS).encode())
# With any of these, the reply needs the prompt's text, or the engine adds turns of its own.
_FIELDS_THAT_FORBID_IDS = (
    "echo",
    "return_prompt_text",
    "suffix",
    "prompt_embeds",
    "enable_response_messages",
    "previous_response_id",
    "previous_input_messages",
    "conversation",
)
_UNREADABLE = ValueError, RecursionError, OverflowError, RequestError


class ClientBody:
    """Parsed, a body takes several times its size. So it is parsed only to be changed."""

    def __init__(self, sent: bytes) -> None:
        """Takes out the client's own IDs. Raises `RequestError` if it cannot be sure of that."""
        self.without_ids = sent
        # Read as Latin-1, UTF-8 has the same structure, and one emoji does not widen all the text.
        encoding = json.detect_encoding(sent)
        self._encoding = "latin-1" if encoding == "utf-8" else encoding
        if not _names_ids(sent):
            return
        try:
            if _remove_ids(fields := self._read()):
                self.without_ids = self._as_bytes(fields)
        except _UNREADABLE as error:  # A router behind the gateway may read more than Python does.
            if isinstance(error, ValueError):
                raise RequestError(f"The body names {_IDS}, and is not a JSON object.") from None
            message = f"The body has too many values or levels to take its {_IDS} out."
            raise RequestError(message, _TRANSFER, Reason.LIMIT_EXCEEDED) from None

    def may_take_ids(self, api: Api) -> bool:
        """Whether an engine answers the same with IDs, as far as a valid body's fields tell."""
        try:
            fields = self._fields
        except _UNREADABLE:
            return False
        if any(fields.get(name) not in (None, False) for name in _FIELDS_THAT_FORBID_IDS):
            return False
        prompt = fields.get("prompt")
        return api != "completion" or type(prompt) is str or type(prompt[0]) is str

    def with_ids(self, api: Api, prompts: Sequence[RenderedPrompt]) -> bytes:
        lists = [write_ids(np.asarray(one.token_ids, np.uint32).data).decode() for one in prompts]
        if api == "completion":
            is_alone = type(self._fields.get("prompt")) is str
            self._fields.set("prompt", lists[0] if is_alone else f"[{','.join(lists)}]")
        else:
            given = self._fields.find(_TRANSFER)
            transfer = JsonObject(given.text if given and given.value else "{}")
            transfer.set(_IDS, lists[0])
            self._fields.set(_TRANSFER, str(transfer))
        return self._as_bytes(self._fields)

    @cached_property
    def _fields(self) -> JsonObject:
        return self._read()

    def _read(self) -> JsonObject:
        if may_have_too_many_values(self.without_ids, Limits()):
            check_json_values([self.without_ids], Limits())
        return JsonObject(self.without_ids.decode(self._encoding, "surrogatepass"))

    def _as_bytes(self, fields: JsonObject) -> bytes:
        return str(fields).encode(self._encoding, "surrogatepass")


def _names_ids(body: bytes) -> bool:
    """Without its zero bytes, UTF-16 spells the name as UTF-8 does."""
    text = body.replace(b"\0", b"")
    if _IDS.encode() in text:
        return True
    return bool(_ESCAPED_LETTER.search(text) and _IDS_IN_ANY_SPELLING.search(text))


def _remove_ids(fields: JsonObject) -> bool:
    """Gives whether there were any. A key that stands twice loses them in both places."""
    had_some = False
    for index, member in enumerate(fields.members):
        if member.key == _TRANSFER and type(member.value) is dict:
            transfer, had_some = JsonObject(member.text), had_some or _IDS in member.value
            transfer.remove(_IDS)
            fields.members[index] = member._replace(text=str(transfer))
    return had_some
