"""Adds a `break` to each loop that searches, and that does nothing once it has set a flag.

Many templates are written without `break`. Gemma 4's then walks through the whole conversation for
each of its messages.
"""

from jinja2 import nodes

_ARITHMETIC = nodes.Add, nodes.Sub, nodes.Const, nodes.Name, nodes.Getattr, nodes.Filter


def end_finished_searches(template: nodes.Template) -> None:
    """Changes the tree in place."""
    for loop in list(template.find_all(nodes.For)):
        if loop.body and _has_a_sequence_of_its_own(loop) and (finished := _when_finished(loop)):
            loop.body.insert(-1, nodes.If(finished, [nodes.Break()], [], []))


def _has_a_sequence_of_its_own(loop: nodes.For) -> bool:
    """Then nothing can tell that the loop has left some of it unread."""
    source = loop.iter
    is_range = isinstance(source, nodes.Call) and source.node == nodes.Name("range", "load")
    is_slice = isinstance(source, nodes.Getitem) and isinstance(source.arg, nodes.Slice)
    return (is_range or is_slice) and not (loop.test or loop.else_ or loop.recursive)


def _when_finished(loop: nodes.For) -> nodes.Expr | None:
    """A condition under which a pass does nothing, so that it holds for all later passes too."""
    *assignments, choice = loop.body
    own_names = {name.name for name in _names_in(loop.target)}
    for one in assignments:
        if not (isinstance(one, nodes.Assign) and _is_an_index(one, own_names)):
            return None
        own_names.update(name.name for name in _names_in(one.target))
    if not isinstance(choice, nodes.If):
        return None
    test, needs_it_true = choice.test, bool(choice.body)
    if needs_it_true and (choice.elif_ or choice.else_):
        return None
    while needs_it_true and isinstance(test, nodes.And):
        test = test.left
    flag = test.node if isinstance(test, nodes.Not) else test
    if not (isinstance(flag, nodes.Getattr) and isinstance(flag.node, nodes.Name)):
        return None
    if flag.node.name in {"loop", *own_names}:
        return None
    own_flag = nodes.Getattr(nodes.Name(flag.node.name, "load"), flag.attr, "load")
    return nodes.Not(own_flag) if needs_it_true == (flag is test) else own_flag


def _is_an_index(assignment: nodes.Assign, own_names: set[str]) -> bool:
    """Whether it only works out a number such as `messages|length - loop.index`."""
    for node in (assignment.node, *assignment.node.find_all(nodes.Node)):
        if not isinstance(node, _ARITHMETIC):
            return False
        if isinstance(node, nodes.Name) and node.name in own_names:
            return False
        if isinstance(node, nodes.Filter) and node.name != "length":
            return False
        if isinstance(node, nodes.Getattr) and node.attr not in ("index", "index0"):
            return False
    return isinstance(assignment.target, nodes.Name)


def _names_in(target: nodes.Node) -> list[nodes.Name]:
    return [target] if isinstance(target, nodes.Name) else list(target.find_all(nodes.Name))
