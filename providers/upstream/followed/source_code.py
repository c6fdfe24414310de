"""Reads a definition from a package's source files, without importing the package."""

import ast
import hashlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

ABSENT = "absent"
_Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


def package_of(name: str) -> str:
    return name.partition(".")[0]


def installed_at(package: str) -> Path:
    """The folder that holds the package."""
    spec = find_spec(package)
    assert spec and spec.origin
    return Path(spec.origin).parents[1]


def definition(name: str, folder: Path) -> ast.AST | None:
    """The syntax tree of a name in `FOLLOWS`, without docstrings. None if there is no such code."""
    module, _, inside = name.partition(":")
    node: ast.AST | None = _parsed(folder / f"{module.replace('.', '/')}.py")
    for part in inside.split(".") if inside else ():
        members = [one for one in getattr(node, "body", ()) if isinstance(one, _Definition)]
        node = {one.name: one for one in members}.get(part)  # The last comes after its overloads.
    return node and _WithoutDocstrings().visit(node)


def digest(name: str, folder: Path) -> str:
    if (node := definition(name, folder)) is None:
        return ABSENT
    return hashlib.sha256(ascii(_as_data(node)).encode()).hexdigest()[:12]


def forget_files() -> None:
    """The syntax trees take tens of megabytes."""
    _parsed.cache_clear()


@cache
def _parsed(file: Path) -> ast.Module | None:
    return ast.parse(file.read_bytes()) if file.is_file() else None


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def _as_data(value: object) -> object:
    """Leaves out empty fields. Each Python adds some, so `ast.dump` differs between them."""
    if isinstance(value, list):
        return list(map(_as_data, value))
    if not isinstance(value, ast.AST):
        return value
    fields = [(key, one) for key, one in ast.iter_fields(value) if one not in (None, [])]
    return type(value).__name__, [(key, _as_data(one)) for key, one in fields]
