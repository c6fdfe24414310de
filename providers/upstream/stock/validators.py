"""pydantic's validation of vLLM's models, but ending at the first wrong item of a list.

An error for each of a million wrong items would take a gigabyte.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic_core import SchemaValidator

_CONTAINERS = ("list", "dict", "set", "frozenset", "tuple")


def failing_fast(stock: Any) -> Callable[[Any], Any]:
    """Takes a model's or an adapter's validator."""
    validator = stock
    with suppress(TypeError, ValueError):  # Another version of pydantic.
        schema, config, *_ = stock.__reduce__()[1]
        validator = SchemaValidator(_with_fail_fast(schema), config, _use_prebuilt=False)
    return partial(validator.validate_python, from_attributes=True)


def _with_fail_fast(schema: Any) -> Any:
    if type(schema) in (list, tuple):
        return type(schema)(map(_with_fail_fast, schema))
    if type(schema) is not dict:
        return schema
    kind = schema.get("type")
    is_schema = type(kind) is str
    copy = {
        key: value if is_schema and key in ("default", "metadata") else _with_fail_fast(value)
        for key, value in schema.items()
    }
    return copy | {"fail_fast": True} if is_schema and kind in _CONTAINERS else copy
