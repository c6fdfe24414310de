"""A client's request body, and the two changes that may be made to it."""

import json
import re
from collections.abc import Sequence

import numpy as np

from tokenside.v1.prompt_pb2 import RenderedPrompt

from ...core.errors import Reason, RequestError
from ...core.json_text import write_ids
from ...core.limits import check_json_values, may_have_too_many_values
from ...core.requests import Api
from ...core.settings import Limits
from .json_object import JsonObject

_TRANSFER, _IDS = "kv_transfer_params", "prompt_token_ids"
_IDS_IN_ANY_SPELLING = re.compile("".join(rf"(?:{c}|\\u00(?i:{ord(c):x}))" for c in _IDS))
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


class ClientBody:
    def __init__(self, sent: bytes) -> None:
        """Takes out the client's own IDs. Raises `RequestError` if it cannot be sure of that."""
        self.without_ids, self.is_readable = sent, False
        self._encoding, text = json.detect_encoding(sent), ""
        try:
            text = sent.decode(self._encoding, "surrogatepass")  # As `json.loads` does.
            if may_have_too_many_values(sent, Limits()):
                check_json_values([sent], Limits())
            self._fields = JsonObject(text)
            if self._remove_clients_ids():
                self.without_ids = self._as_bytes()
            self.is_readable = True
        except ValueError:  # The engine cannot read it either, and says why.
            pass
        except (RecursionError, OverflowError, RequestError):  # The engine may still read it.
            if _IDS_IN_ANY_SPELLING.search(text):
                message = f"The body has too many values or levels to take its {_IDS} out."
                raise RequestError(message, _TRANSFER, Reason.LIMIT_EXCEEDED) from None

    def may_take_ids(self, api: Api) -> bool:
        """Whether an engine answers the same with IDs, as far as a valid body's fields tell."""
        if any(self._fields.get(name) not in (None, False) for name in _FIELDS_THAT_FORBID_IDS):
            return False
        prompt = self._fields.get("prompt")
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
        return self._as_bytes()

    def _remove_clients_ids(self) -> bool:
        """Gives whether there were any. A key that stands twice loses them in both places."""
        members, had_some = self._fields.members, False
        for index, member in enumerate(members):
            if member.key == _TRANSFER and type(member.value) is dict:
                transfer, had_some = JsonObject(member.text), had_some or _IDS in member.value
                transfer.remove(_IDS)
                members[index] = member._replace(text=str(transfer))
        return had_some

    def _as_bytes(self) -> bytes:
        return str(self._fields).encode(self._encoding, "surrogatepass")
