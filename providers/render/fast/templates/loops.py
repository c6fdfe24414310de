"""Rewrites a template so that its outermost loops run through `Passes`, which can skip passes.

A loop's passes hand nothing on but namespaces, since Jinja forgets a pass's own variables and the
sandbox lets nothing else change. So `Passes` must know only which variables a loop may read, and
how far it has looked into each list of messages.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

LOOP_VALUES = frozenset(
    {"index", "index0", "first", "last", "length", "revindex", "revindex0", "previtem", "nextitem"}
)


@dataclass(frozen=True, slots=True)
class Loop:
    variables: tuple[str, ...]
    """All that its body, or a macro that it calls, may read or change."""
    has_break: bool
    bounds: frozenset[str]
    """Those that it only compares numbers with, such as "ns.last_query_index"."""


@dataclass(frozen=True, slots=True)
class Plan:
    loops: list[Loop]
    """By the number that the rewritten loop gives to `Passes.run`."""
    indexed: frozenset[str]
    """Variables of which every use now goes through `Passes`."""


def rewrite(template: nodes.Template) -> Plan:
    """Changes the tree in place. The result needs `Passes` as its environment's `passes`."""
    macros: dict[str, nodes.Macro] = {}
    for macro in template.find_all(nodes.Macro):
        if macros.setdefault(macro.name, macro) is not macro:
            return Plan([], frozenset())  # A name would not tell which of two is meant.
    uses_chance = any(node.name == "random" for node in template.find_all(nodes.Filter))
    if uses_chance or template.find(nodes.Block):
        return Plan([], frozenset())
    loops: list[Loop] = []
    for node in _outermost_loops(template.body):
        if _replace_loop_values(node):
            number = nodes.Const(len(loops))
            variables, scope = _variables(node, macros)
            loops.append(Loop(variables, _breaks(node.body), _bounds(scope)))
            node.iter = _ask("run", number, nodes.ContextReference(), node.iter)
    indexed = frozenset(
        node.node.name
        for node in template.find_all(nodes.Getitem)
        if isinstance(node.node, nodes.Name) and _may_be_an_index(node.arg)
    ) - {"loop"}
    _WatchUses(indexed, {bound for loop in loops for bound in loop.bounds}).visit(template)
    template.set_lineno(1)
    return Plan(loops, indexed)


def _outermost_loops(body: list[Any]) -> Iterator[nodes.For]:
    for node in body:
        if isinstance(node, nodes.If):
            yield from _outermost_loops([*node.body, *node.elif_, *node.else_])
        elif isinstance(node, nodes.For) and not (node.recursive or node.test or node.else_):
            yield node


def _breaks(body: Iterable[nodes.Node]) -> bool:
    """Whether it has a `break` that does not belong to an inner loop."""
    return any(
        isinstance(node, nodes.Break)
        or _breaks(node.else_ if isinstance(node, nodes.For) else node.iter_child_nodes())
        for node in body
    )


def _variables(
    loop: nodes.For, macros: dict[str, nodes.Macro]
) -> tuple[tuple[str, ...], list[nodes.Node]]:
    """Also gives all the code that a pass may run."""
    names: set[str] = set()
    scope: list[nodes.Node] = list(loop.body)
    for node in scope:
        for use in node.find_all((nodes.Name, nodes.NSRef)):
            name = use.name  # type: ignore[attr-defined]
            if name not in names and name in macros:
                scope.append(macros[name])
            names.add(name)
    return tuple(sorted(names - {"loop"})), [nodes.Assign(loop.target, nodes.Const(0)), *scope]


def _bounds(scope: list[nodes.Node]) -> frozenset[str]:
    """The variables, and values of namespaces, that stand only on the right of comparisons."""
    compared: set[str] = set()
    used_otherwise: set[str] = set()
    pending = list(scope)
    for node in pending:
        if isinstance(node, nodes.Compare) and (bound := _bound_of(node)):
            compared.add(bound)
            pending.append(node.expr)
        elif isinstance(node, nodes.NSRef):
            used_otherwise.add(f"{node.name}.{node.attr}")
        elif path := _path_of(node):
            used_otherwise.add(path)
        else:
            pending += node.iter_child_nodes()
    owners = {path.partition(".")[0] for path in used_otherwise | compared if "." in path}
    return frozenset(
        path
        for path in compared - used_otherwise - owners
        if path.partition(".")[0] not in used_otherwise | compared - {path}
    )


def _bound_of(comparison: nodes.Compare) -> str | None:
    is_simple = len(comparison.ops) == 1 and comparison.ops[0].op in _ORDERS
    return _path_of(comparison.ops[0].expr) if is_simple else None


def _path_of(node: nodes.Node) -> str | None:
    if isinstance(node, nodes.Getattr) and isinstance(node.node, nodes.Name):
        return f"{node.node.name}.{node.attr}"
    return node.name if isinstance(node, nodes.Name) else None


def _replace_loop_values(loop: nodes.For) -> bool:
    """False, with nothing changed, if the body does more with `loop` than read its values."""
    uses = [use for node in loop.body for use in _own_loop_uses(node, loop)]
    if not all(isinstance(use, nodes.Getattr) and use.attr in LOOP_VALUES for use in uses):
        return False
    replacer = _ReplaceLoopValues({id(use) for use in uses})
    loop.body = [replacer.visit(node) for node in loop.body]
    return True


def _own_loop_uses(node: nodes.Node, parent: nodes.Node) -> Iterator[nodes.Node]:
    """The parent of each `loop` that does not belong to an inner loop."""
    if isinstance(node, nodes.Name):
        yield from [parent] if node.name == "loop" else []
        return
    for child in node.iter_child_nodes(exclude=("body",) if isinstance(node, nodes.For) else ()):
        yield from _own_loop_uses(child, node)


class _ReplaceLoopValues(NodeTransformer):
    def __init__(self, uses: set[int]) -> None:
        self._uses = uses

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        if id(node) in self._uses:
            return nodes.EnvironmentAttribute(f"passes.{node.attr}")
        return self.generic_visit(node)


class _WatchUses(NodeTransformer):
    def __init__(self, indexed: frozenset[str], bounds: set[str]) -> None:
        self._indexed, self._bounds = indexed, bounds

    def visit_For(self, node: nodes.For) -> nodes.Node:
        """`range(start, messages|length)` needs the list only as far as the loop gets."""
        match node.iter:
            case nodes.Call(
                node=nodes.Name(name="range") as function,
                args=[start, nodes.Filter(node=items) as end],
                kwargs=[],
                dyn_args=None,
                dyn_kwargs=None,
            ) if _is_length(end) and items and self._is_watched(items):
                node.iter = nodes.Const(None)
                self.generic_visit(node)
                node.iter = _ask("indexes_to_the_end", function, self.visit(start), items)
                return node
        return self.generic_visit(node)

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        if self._is_watched(node.node) and not isinstance(node.arg, nodes.Slice):
            return _ask("item", node.node, self.visit(node.arg))
        return self.generic_visit(node)

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        if (bound := _bound_of(node)) in self._bounds:
            number, value = self.visit(node.expr), self.visit(node.ops[0].expr)
            order = nodes.Const(node.ops[0].op)
            return _ask("compare_to_bound", number, order, value, nodes.Const(bound))
        # `index + 1 < messages|length` needs only that the list goes on a little.
        if len(node.ops) == 1 and node.ops[0].op in _ORDERS:
            right = node.ops[0].expr
            less = 0
            if isinstance(right, nodes.Sub) and _is_count(right.right):
                right, less = right.left, right.right.value  # type: ignore[attr-defined]
            if _is_length(right) and self._is_watched(right.node):  # type: ignore[attr-defined]
                items = right.node  # type: ignore[attr-defined]
                order, number = nodes.Const(node.ops[0].op), self.visit(node.expr)
                return _ask("compare_length", number, order, items, nodes.Const(less))
        return self.generic_visit(node)

    def visit_Name(self, node: nodes.Name) -> nodes.Node:
        return _ask("whole", node) if self._is_watched(node) else node

    def _is_watched(self, node: nodes.Node) -> bool:
        return isinstance(node, nodes.Name) and node.ctx == "load" and node.name in self._indexed


_ORDERS = ("eq", "ne", "lt", "lteq", "gt", "gteq")


def _is_count(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Const) and type(node.value) is int and node.value >= 0


def _is_length(node: nodes.Node) -> bool:
    return (
        isinstance(node, nodes.Filter)
        and node.name in ("length", "count")
        and not (node.args or node.kwargs or node.dyn_args or node.dyn_kwargs)
    )


def _may_be_an_index(node: nodes.Node) -> bool:
    is_key = isinstance(node, nodes.Const) and isinstance(node.value, str)
    return not (is_key or isinstance(node, nodes.Slice))


def _ask(method: str, *arguments: nodes.Node) -> nodes.Filter:
    """Calls a method of `Passes` as a filter, which needs no check by the sandbox.

    Its value comes from the environment, so that Jinja does not take the call for a constant.
    """
    passes = nodes.EnvironmentAttribute("passes")
    return nodes.Filter(passes, f"passes.{method}", list(arguments), [], None, None)
