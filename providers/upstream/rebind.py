"""Runs a function of vLLM's with one of its module's names replaced, for this caller alone."""

from collections.abc import Callable
from types import FunctionType
from typing import Any


def rebound(function: Any, **replacements: object) -> Callable[..., Any]:
    if missing := replacements.keys() - set(function.__code__.co_names):
        raise AttributeError(f"{function.__qualname__} does not use {', '.join(missing)}")
    names = function.__globals__ | replacements
    return FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
