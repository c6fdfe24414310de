"""Short cuts through Jinja's sandbox, for the plain data that a chat template mostly touches."""

from types import BuiltinMethodType
from typing import Any

from jinja2 import Environment
from jinja2.runtime import Context, LoopContext
from jinja2.utils import Namespace

from ....upstream.encoders.jinja import namespace_values

_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_DICT_METHODS = frozenset({"get", "items", "keys", "values"})
_SAFE_TEXT_METHODS = frozenset(n for n in dir(str) if not n.startswith(("_", "format")))
_LOOP_VALUES = frozenset({"first", "last", "index", "index0", "length"})
_PLAIN = frozenset({str, int, bool, float, list, dict, type(None)})


def add_short_cuts(sandbox: Any) -> None:
    """Each gives what the sandbox would, which takes ten times as long to find that it is safe."""
    environment: Environment = sandbox
    checked_getattr, checked_call = sandbox.getattr, sandbox.call
    undefined, namespace = environment.undefined, sandbox.globals["namespace"]

    def get(owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind is dict:
            if name not in _DICT_ATTRIBUTES:
                return owner[name] if name in owner else undefined(obj=owner, name=name)
            if name in _SAFE_DICT_METHODS:
                return getattr(owner, name)
        elif kind is str:
            if name in _SAFE_TEXT_METHODS:
                return getattr(owner, name)
        elif kind is LoopContext:
            if name in _LOOP_VALUES:
                return getattr(owner, name)
        elif issubclass(kind, Namespace) and name[0] != "_":
            value = namespace_values(owner).get(name, get)
            if type(value) in _PLAIN:
                return value
        return checked_getattr(owner, name)

    def call(context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Jinja adds a keyword of its own inside a loop.
        if type(function) is BuiltinMethodType and all(key[0] == "_" for key in kwargs):
            return function(*args)
        if function is namespace and all(key[0] != "_" for key in kwargs):
            return function(*args, **kwargs)
        return checked_call(context, function, *args, **kwargs)

    sandbox.getattr, sandbox.call = get, call
