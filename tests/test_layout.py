"""The shape of the source: imports point one way, and vLLM's private names have one door."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from .support.folders import ROOT

# A package imports only from itself and from the ranks before its own.
RANKS = [
    {"core"},
    {"providers.upstream", "serving", "client"},
    {"providers.loading"},
    {"providers.media"},
    {"providers.render"},
    {"providers.engine"},
    {"sidecar", "generation", "gateway"},
    {"cli"},
]
UPSTREAM_PACKAGES = ("vllm", "transformers")


@cache
def sources():
    """Each module's syntax tree, by its name within `tokenside`."""
    folders = {name.partition(".")[0] for rank in RANKS for name in rank}
    packages = {path.parent.name for path in ROOT.glob("*/__init__.py")}
    assert packages - {"tests", "bench"} == folders
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
        for folder in folders
        for path in (ROOT / folder).rglob("*.py")
    }


def imported_names(module, tree):
    """Absolute, and also those imported late or only for their types."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = f"tokenside.{module}".rpartition(".")[0]
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


@cache
def import_graph():
    def module_of(name):
        name = name.removeprefix("tokenside.")
        parent = name.rpartition(".")[0]
        choices = (name, f"{name}.__init__", parent, f"{parent}.__init__")
        return next(choice for choice in choices if choice in sources())

    return {
        module: {
            module_of(name)
            for name in imported_names(module, tree)
            if name.startswith("tokenside.") and not name.startswith("tokenside.v1")
        }
        for module, tree in sources().items()
    }


def package_and_rank(module):
    for rank, packages in enumerate(RANKS):
        for package in packages:
            if module.startswith(f"{package}."):
                return package, rank
    assert module == "providers.__init__"
    return "providers", 0


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def private_names(module, tree):
    """Those that the module imports, reads from another object, or may inherit or override."""
    foreign = set()
    for name in imported_names(module, tree):
        if name.startswith(UPSTREAM_PACKAGES):
            foreign.add(name.rpartition(".")[2])
            yield from filter(is_private, name.split("."))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if ast.unparse(node.value) not in ("self", "cls"):
                yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            # For `getattr` or `vars`. The suffix of some fields in our protos is no such name.
            if node.value.isidentifier() and is_private(node.value) and node.value != "_json":
                yield node.value
        elif isinstance(node, ast.ClassDef) and foreign & set(map(ast.unparse, node.bases)):
            yield from inherited_private_names(node)


def inherited_private_names(subclass):
    attributes = [node for node in ast.walk(subclass) if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    yield from (node.attr for node in attributes if is_private(node.attr) and node.attr not in own)
    for node in subclass.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and is_private(node.name):
            yield node.name


def test_no_imports_run_in_a_circle():
    order = list(TopologicalSorter(import_graph()).static_order())  # Its error names the circle.
    assert order.index("providers.render.read") < order.index("providers.render.pipeline")


def test_imports_point_one_way():
    for module, imports in import_graph().items():
        package, rank = package_and_rank(module)
        for other in imports:
            other_package, other_rank = package_and_rank(other)
            assert other_package == package or other_rank < rank, f"{module} imports {other}"


def test_only_providers_import_vllm():
    for module, tree in sources().items():
        names = [n for n in imported_names(module, tree) if n.startswith(UPSTREAM_PACKAGES)]
        assert module.startswith("providers.") or not names, module


def test_private_names_stay_behind_one_door():
    found = {
        module: sorted(set(private_names(module, tree)))
        for module, tree in sources().items()
        if module.startswith("providers.") and not module.startswith("providers.upstream.")
    }
    assert {module: names for module, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "code",
    [
        "from vllm import _a",
        "from transformers._a import b",
        "renderer._a()",
        "self._renderer._a = 1",
        "getattr(renderer, '_a')",
        "from vllm import B\nclass C(B):\n def _a(self): ...",
        "from vllm import B\nclass C(B):\n def d(self): self._a()",
    ],
)
def test_each_way_to_use_a_private_name_is_seen(code):
    assert set(private_names("providers.render.some", ast.parse(code))) == {"_a"}
