"""Makes one join of `'<s>' + content + '</s>'`, where each `+` would copy the content again."""

from functools import reduce
from operator import add
from typing import Any

from jinja2 import Environment, nodes
from jinja2.visitor import NodeTransformer

_FILTER = "sums.add_up"
_FEWEST_TERMS = 3


def join_sums(template: nodes.Template, sandbox: Environment) -> None:
    """Changes the tree in place, and gives the sandbox the filter that it then needs."""
    sandbox.filters = sandbox.filters | {_FILTER: _add_up}
    _JoinSums().visit(template)
    template.set_lineno(1)


class _JoinSums(NodeTransformer):
    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        terms: list[Any] = [node]
        while isinstance(terms[0], nodes.Add):
            terms[:1] = terms[0].left, terms[0].right
        if len(terms) < _FEWEST_TERMS:
            return self.generic_visit(node)
        listed = nodes.Tuple(list(map(self.visit, terms)), "load")
        return nodes.Filter(listed, _FILTER, [], [], None, None)


def _add_up(terms: tuple[Any, ...]) -> Any:
    for term in terms:
        if type(term) is not str:  # Even Markup, whose `+` escapes its neighbours.
            return reduce(add, terms)
    return "".join(terms)
