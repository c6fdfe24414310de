"""How two requests' bodies differ, part by part."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from ....core.requests import Json

CONVERSATION_KEYS = ("messages", "input")
_LISTS = ("tools", "system", *CONVERSATION_KEYS)
# In the order in which they usually enter a prompt. Any other key counts as 2.
_RANKS = {"tools": 0, "system": 1, "instructions": 1, "messages": 3, "input": 3, "prompt": 3}
_LINEAGE_KEYS = ("model", "cache_salt")


@dataclass(frozen=True, slots=True)
class Change:
    key: str
    index: int | None
    """In the list under `key`, if both bodies have one there."""
    old: Any
    new: Any
    """These two are None where a body has no such part."""
    field: str | None = None
    """The key within those two, if the change is of no more than that."""

    @property
    def values(self) -> tuple[Any, Any]:
        """What has changed."""
        if self.field is None:
            return self.old, self.new
        return self.old.get(self.field), self.new.get(self.field)

    @property
    def path(self) -> str:
        return self.key if self.index is None else f"{self.key}[{self.index}]"

    @property
    def is_growth(self) -> bool:
        """Whether one conversation ends here, and the other goes on."""
        has_ended = self.old is None or self.new is None
        return self.key in CONVERSATION_KEYS and self.index is not None and has_ended

    def undone(self, old_body: Json, new_body: Json) -> Json:
        if self.key not in old_body:
            return {key: value for key, value in new_body.items() if key != self.key}
        value = old_body[self.key]
        if self.index is not None and self.old is not None and self.new is not None:
            item, rest = self.old, new_body[self.key][self.index + 1 :]
            if self.field is not None:
                item = new_body[self.key][self.index] | {self.field: self.old.get(self.field)}
                item = {key: part for key, part in item.items() if part is not None}
            value = [*value[: self.index], item, *rest]
        return new_body | {self.key: value}


def changes_by_key(old_body: Json, new_body: Json) -> Iterator[Iterator[Change]]:
    for key in sorted(old_body | new_body, key=lambda key: (_RANKS.get(key, 2), key)):
        if key not in _LINEAGE_KEYS:
            yield _changes(key, old_body.get(key), new_body.get(key))


def _changes(key: str, old: Any, new: Any) -> Iterator[Change]:
    if not (key in _LISTS and isinstance(old, list) and isinstance(new, list)):
        if not is_same(old, new):
            yield Change(key, None, old, new)
        return
    for index, (old_item, new_item) in enumerate(zip_longest(old, new)):
        if not is_same(old_item, new_item):
            if key in CONVERSATION_KEYS and _are_alike(old_item, new_item):
                for field in _keys(old_item | new_item):
                    if not is_same(old_item.get(field), new_item.get(field)):
                        yield Change(key, index, old_item, new_item, field)
            yield Change(key, index, old_item, new_item)
        if old_item is None or new_item is None:
            return


def _are_alike(old: Any, new: Any) -> bool:
    are_objects = isinstance(old, dict) and isinstance(new, dict)
    return are_objects and all(old.get(key) == new.get(key) for key in ("role", "type"))


def is_same(old: Any, new: Any) -> bool:
    """Unlike `==`, it minds the order of keys, and tells 1 from 1.0. So do templates."""
    return first_difference(old, new) is None


def first_difference(old: Any, new: Any) -> tuple[str, Any, Any] | None:
    """The path of the first values that differ, and those values."""
    if type(old) is not type(new) or not isinstance(old, dict | list):
        return None if type(old) is type(new) and old == new else ("", old, new)
    if isinstance(old, list):
        steps = [(f"[{index}]", *pair) for index, pair in enumerate(zip_longest(old, new))]
    else:
        steps = [(f".{key}", old.get(key), new.get(key)) for key in _keys(old | new)]
    for step, old_part, new_part in steps:
        if found := first_difference(old_part, new_part):
            return step + found[0], found[1], found[2]
    return ("", old, new) if isinstance(old, dict) and _keys(old) != _keys(new) else None


def differs_only_in_key_order(old: Any, new: Any) -> bool:
    """Also within the JSON text of a call's arguments."""
    _, old, new = first_difference(old, new) or ("", old, new)
    if isinstance(old, str) and isinstance(new, str):
        with suppress(ValueError, RecursionError):
            old, new = json.loads(old), json.loads(new)
    return isinstance(old, dict) and not is_same(old, new) and _sorted(old) == _sorted(new)


def _sorted(value: Json) -> str:
    return json.dumps(value, sort_keys=True)


def _keys(value: Json) -> list[str]:
    """Anthropic's clients move that marker with each turn, and it changes no token."""
    return [key for key in value if key != "cache_control"]
