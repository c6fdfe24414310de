"""Copies of vLLM's functions and objects, which one caller can change without affecting others."""

from collections.abc import Callable
from types import FunctionType
from typing import Any


def rebound(function: Any, **replacements: object) -> Callable[..., Any]:
    """The function, with some names of its module replaced."""
    if missing := replacements.keys() - set(function.__code__.co_names):
        raise AttributeError(f"{function.__qualname__} does not use {', '.join(missing)}")
    names = function.__globals__ | replacements
    twin = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def shallow_copy(original: Any, kind: type | None = None) -> Any:
    """Of the original's class, or of `kind`. `copy.copy` would load a tokenizer from its files."""
    twin: Any = object.__new__(kind or type(original))
    vars(twin).update(vars(original))
    return twin
