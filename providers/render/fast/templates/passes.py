"""Runs a template's outermost loops, and skips the passes that would repeat the last render's.

After each of a loop's last passes it takes a checkpoint: the namespaces, and how far the loop has
looked into each list. A later render starts from a checkpoint if its variables were the same at
the loop's beginning, and its lists are the same that far. A bound, which is a number that the loop
only compares with, may differ if all comparisons so far come out the same. In many templates the
index of the last question is one. `loops.py` prepares the template.
"""

import operator
from collections.abc import Iterable, Iterator
from math import inf
from sys import maxsize
from typing import Any

import msgspec
from jinja2 import Environment, Undefined
from jinja2.runtime import Context, Macro
from jinja2.sandbox import MAX_RANGE
from jinja2.utils import Namespace

from .....core.fast_paths import StepAside
from .....core.requests import Json
from ....upstream.encoders.jinja import namespace_values
from ...memory.compare import same, same_items
from ...memory.plain_data import exact_bytes
from .loops import Loop, Plan

_CHECKPOINTS = 8
_LAST_PASSES = 16
"""A checkpoint is taken after each of these, and before the pass that a bound points at."""
_WHOLE = maxsize
"""The reach of a pass that has seen where a list ends."""
_PURE_GLOBALS = frozenset({"range", "dict", "namespace", "raise_exception", "cycler", "joiner"})
_SMALL = frozenset({int, bool, float, type(None), Undefined})
_ORDERS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "lteq": operator.le,
    "gt": operator.gt,
    "gteq": operator.ge,
}
_Span = tuple[float, float]


class _Checkpoint(msgspec.Struct):
    passes: int
    reaches: list[int]
    """For each of the loop's lists, how many of its first items the passes depend on."""
    spans: dict[str, _Span]
    """For each of the loop's bounds, the values with which the passes would be the same."""
    namespaces: list[Json]
    weight: int


class LoopRun(msgspec.Struct):
    values: list[Any]
    """The variables as the loop began. Each namespace is here as its names and then its values."""
    lists: list[list[Any]]
    """What it ran over, and then the lists that it may index."""
    pieces: list[str]
    """The text of each pass."""
    checkpoints: list[_Checkpoint]
    bounds: dict[str, int]
    """By their names in `Loop.bounds`. They are not among the `values`."""


class Passes:
    """Serves one render. While a loop runs, it also answers for Jinja's `loop`."""

    def __init__(self, environment: Environment, plan: Plan, last: dict[int, LoopRun]) -> None:
        self._environment, self._plan, self._last = environment, plan, last
        self.runs: dict[int, LoopRun] = {}
        self.output: list[str] = []
        """What the template has written since the last piece."""
        self._pieces: list[str] = []
        self._items: list[Any] = []
        self._reaches: dict[int, int] = {}
        self._spans: dict[str, _Span] = {}
        self.index0 = self.skipped = self.ran = 0

    def pieces(self) -> list[str]:
        """The whole text, with a piece for each pass and for what lies between loops."""
        self._end_piece()
        return list(filter(None, self._pieces))

    def run(self, number: int, context: Context, iterable: Any) -> Iterator[Any]:
        loop = self._plan.loops[number]
        if loop.has_break and isinstance(iterable, Iterator):
            raise StepAside("iterator")  # What the loop leaves of it may be read later.
        items = self._items = iterable if type(iterable) is list else list(iterable)
        self._end_piece()
        run, namespaces = self._begin(loop, context, items)
        self._reaches = dict.fromkeys(map(id, run.lists), 0)
        self._spans = dict.fromkeys(run.bounds, (-inf, inf))
        if namespaces is not None:
            self.runs[number] = run
            if (last := self._last.get(number)) and last.checkpoints:
                self._resume(run, last, namespaces)
        self.skipped += len(run.pieces)
        first_checkpoint, at_bounds = len(items) - _LAST_PASSES, set(run.bounds.values())
        for self.index0 in range(len(run.pieces), len(items)):
            self.ran += 1
            yield items[self.index0]
            run.pieces.append(self._end_piece())
            is_wanted = self.index0 >= first_checkpoint or self.index0 + 1 in at_bounds
            if is_wanted and namespaces is not None:
                self._take_checkpoint(run, namespaces)

    def item(self, owner: Any, key: Any) -> Any:
        if id(owner) in self._reaches:
            self._reach(owner, key + 1 if type(key) is int and key >= 0 else _WHOLE)
        return self._environment.getitem(owner, key)

    def whole(self, value: Any) -> Any:
        if id(value) in self._reaches:
            self._reaches[id(value)] = _WHOLE
        return value

    def compare_length(self, number: Any, order: str, items: Any, less: int) -> Any:
        if id(items) in self._reaches:
            self._reach(items, number + less + 1 if type(number) is int else _WHOLE)
        return _ORDERS[order](number, len(items) - less)

    def compare_to_bound(self, number: Any, order: str, value: Any, bound: str) -> Any:
        if span := self._spans.get(bound):
            low, high = span
            if not type(number) is type(value) is int or number == value:
                self._spans[bound] = value, value
            elif number < value:
                self._spans[bound] = max(low, number + 1), high
            else:
                self._spans[bound] = low, min(high, number - 1)
        return _ORDERS[order](number, value)

    def indexes_to_the_end(self, function: Any, start: Any, items: Any) -> Iterable[int]:
        if not self._is_pure("range", function):
            raise StepAside("request")
        indexes = function(start, len(items))
        if id(items) not in self._reaches or start < 0:
            self.whole(items)
            return indexes
        return self._while_reaching(indexes, items)

    def _while_reaching(self, indexes: range, items: list[Any]) -> Iterator[int]:
        for index in indexes:
            self._reach(items, index + 1)
            yield index
        self.whole(items)

    @property
    def index(self) -> int:
        return self.index0 + 1

    @property
    def first(self) -> bool:
        return self.index0 == 0

    @property
    def last(self) -> bool:
        self._reach(self._items, self.index0 + 2)
        return self.index0 + 1 == len(self._items)

    @property
    def length(self) -> int:
        return len(self.whole(self._items))

    @property
    def revindex(self) -> int:
        return self.length - self.index0

    @property
    def revindex0(self) -> int:
        return self.length - self.index

    @property
    def previtem(self) -> Any:
        return self._environment.undefined() if self.first else self._items[self.index0 - 1]

    @property
    def nextitem(self) -> Any:
        return self._environment.undefined() if self.last else self._items[self.index0 + 1]

    def _reach(self, items: list[Any], count: int) -> None:
        if count > self._reaches[id(items)]:
            self._reaches[id(items)] = count if count <= len(items) else _WHOLE

    def _end_piece(self) -> str:
        piece = "".join(self.output)
        self.output.clear()
        self._pieces.append(piece)
        return piece

    def _begin(
        self, loop: Loop, context: Context, items: list[Any]
    ) -> tuple[LoopRun, dict[str, Json] | None]:
        """Also gives the loop's namespaces, or None if it reads more than can be compared."""
        run = LoopRun([], [items], [], [], {})
        namespaces: dict[str, Json] = {}
        for name in loop.variables:
            value = context.resolve_or_missing(name)
            kind = type(value)
            if kind is list and name in self._plan.indexed:
                run.lists.append(value)
                value = list
            elif kind is int and name in loop.bounds:
                run.bounds[name], value = value, int
            elif issubclass(kind, Namespace):
                held = namespace_values(value)
                if any(held is other for other in namespaces.values()):
                    return run, None
                namespaces[name] = held
                run.values.extend((Namespace, list(held)))
                for key, one in held.items():
                    if type(one) is int and (path := f"{name}.{key}") in loop.bounds:
                        run.bounds[path], one = one, int
                    run.values.append(one)
                continue
            elif kind is Macro and value.name == name:
                value = Macro
            elif kind is not Undefined and callable(value) and not self._is_pure(name, value):
                return run, None  # Such as the clock.
            run.values.append(value)
        if any(map(callable, _big_values(namespaces))):
            return run, None
        return run, namespaces

    def _is_pure(self, name: str, function: object) -> bool:
        return name in _PURE_GLOBALS and function is self._environment.globals[name]

    def _resume(self, run: LoopRun, last: LoopRun, namespaces: dict[str, Json]) -> None:
        if len(run.values) != len(last.values) or not all(map(_alike, run.values, last.values)):
            return
        if max(map(len, run.lists)) > MAX_RANGE:  # A pass that was skipped might now be refused.
            return
        shared = list(map(_reach_allowed, run.lists, last.lists))
        for count in range(len(last.checkpoints), 0, -1):  # If one holds, so do all before it.
            checkpoint = last.checkpoints[count - 1]
            if all(map(operator.le, checkpoint.reaches, shared)) and all(
                low <= run.bounds[name] <= high for name, (low, high) in checkpoint.spans.items()
            ):
                break
        else:
            return
        run.checkpoints = last.checkpoints[:count]
        self._spans = checkpoint.spans.copy()
        for (name, held), saved in zip(namespaces.items(), checkpoint.namespaces, strict=True):
            bounds = {key: held[key] for key in held if f"{name}.{key}" in run.bounds}
            held.clear()
            held.update(saved | bounds)
        for items, reach in zip(run.lists, checkpoint.reaches, strict=True):
            self._reach(items, reach)
        run.pieces.extend(last.pieces[: checkpoint.passes])
        self._pieces += run.pieces

    def _take_checkpoint(self, run: LoopRun, namespaces: dict[str, Json]) -> None:
        reaches = [self._reaches[id(items)] for items in run.lists]
        reaches[0] = max(reaches[0], len(run.pieces))
        if _WHOLE in reaches and len(run.pieces) < len(self._items):
            return  # It would serve only the very same lists, and the last pass's does that.
        weight = 500
        for value in _big_values(namespaces):
            # What is not plain data, such as another namespace, might change later.
            if (data := exact_bytes(value)) is None:
                return
            weight += len(data)
        saved = [held.copy() for held in namespaces.values()]
        run.checkpoints.append(
            _Checkpoint(len(run.pieces), reaches, self._spans.copy(), saved, weight)
        )
        if len(run.checkpoints) > _CHECKPOINTS:
            kept = run.bounds.values()
            spare = (at for at, one in enumerate(run.checkpoints) if one.passes not in kept)
            del run.checkpoints[next(spare, 0)]


def _big_values(namespaces: dict[str, Json]) -> list[Any]:
    return [one for held in namespaces.values() for one in held.values() if type(one) not in _SMALL]


def _alike(one: object, other: object) -> bool:
    """Two undefined values differ only in the message of an error."""
    return one is other or type(one) is type(other) is Undefined or same(one, other)


def _reach_allowed(items: list[Any], last: list[Any]) -> int:
    count = len(items) if items is last else same_items(items, last)
    return _WHOLE if count == len(items) == len(last) else count
