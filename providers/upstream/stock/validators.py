"""pydantic's validation of vLLM's models, but ending at the first wrong item of a list.

An error for each of a million wrong items would take a gigabyte.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic_core import SchemaValidator

from ....core.requests import Json

_CONTAINERS = ("list", "dict", "set", "frozenset", "tuple")
_MANY = 12
_NO_TYPE = "(left out)"


def failing_fast(stock: Any, narrows: bool = False) -> Callable[[Any], Any]:
    """Takes a model's or an adapter's validator. `narrows` changes its errors, and no result."""
    validator = stock
    with suppress(TypeError, ValueError):  # Another version of pydantic.
        schema, config, *_ = stock.__reduce__()[1]
        named = {one["ref"]: one for one in schema.get("definitions", ())} if narrows else None
        validator = SchemaValidator(_quicker(schema, named), config, _use_prebuilt=False)
    return partial(validator.validate_python, from_attributes=True)


def _quicker(schema: Any, named: Json | None) -> Any:
    if type(schema) in (list, tuple):
        return type(schema)(_quicker(one, named) for one in schema)
    if type(schema) is not dict:
        return schema
    kind = schema.get("type")
    is_schema = type(kind) is str
    copy = {
        key: value if is_schema and key in ("default", "metadata") else _quicker(value, named)
        for key, value in schema.items()
    }
    if named is not None and is_schema and kind == "union" and len(copy["choices"]) >= _MANY:
        return _narrowed_by_type(copy, named)
    return copy | {"fail_fast": True} if is_schema and kind in _CONTAINERS else copy


def _narrowed_by_type(union: Json, named: Json) -> Json:
    """pydantic tries each of a Responses item's 30 kinds. This skips those of another `type`."""
    allowed = [(choice, _types_allowed(choice, named)) for choice in union["choices"]]
    own = {key: union.pop(key) for key in ("ref", "metadata", "serialization") if key in union}
    names = {_NO_TYPE, *[name for _, some in allowed for name in some]}
    by_type = {
        name: union | {"choices": choices}
        for name in names
        if (choices := [one for one, some in allowed if not some or name in some])
    }

    def type_of(value: Any) -> str:
        is_dict = type(value) is dict
        name = value.get("type", _NO_TYPE) if is_dict else getattr(value, "type", None)
        return name if type(name) is str and name in names else ""

    return own | {
        "type": "tagged-union",
        "discriminator": type_of,
        "choices": by_type | {"": union},
    }


def _types_allowed(schema: Any, named: Json) -> list[str]:
    """The texts that the schema allows in a `type` field. Empty if that is not plain to see."""
    match schema:
        case {"type": "definition-ref", "schema_ref": name}:
            return _types_allowed(named[name], named)
        case {"type": "model" | "default" | "nullable", "schema": inner}:
            return _types_allowed(inner, named)
        case {"type": "model-fields" | "typed-dict", "fields": {"type": field}}:
            names = _types_allowed(field["schema"], named)
            is_required = field.get("required", schema["type"] == "model-fields")
            may_be_left_out = field["schema"]["type"] == "default" or not is_required
            return [*names, _NO_TYPE] if names and may_be_left_out else names
        case {"type": "literal", "expected": values}:
            return [value for value in values if type(value) is str]
    return []
