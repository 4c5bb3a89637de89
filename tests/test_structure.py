"""The rules that keep the source easy to grow. docs/architecture.md gives the reasons."""

import ast
import collections
import graphlib
import importlib.util
import re
import sys
from pathlib import Path

import pytest

import jaxmps

PACKAGE = Path(jaxmps.__file__).parent
ROOT = Path(__file__).parent.parent

# Each may import only from itself and from earlier rows.
LAYERS = [
    {"_version", "_msl"},
    {"_plan"},
    {"_runtime"},
    {"_backends"},
    {"_policy"},
    {"_jax"},
    {"_checks"},
    {"_ops", "_user_kernels"},
    {"_layers", "_accelerate", "_pickling"},
    {"_selftest"},
    {"mps", "linen", "nnx", "equinox"},
    {"__init__", "__main__"},
]
RANK = {part: rank for rank, parts in enumerate(LAYERS) for part in parts}
BACKEND_NAMES = {"cpu", "cuda", "metal", "simulator", "reference"}

PATHS = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
}
TREES = {name: ast.parse(path.read_text("utf-8")) for name, path in PATHS.items()}


def part_of(module):
    return module.partition(".")[0]


def imported_names(module, tree):
    """Absolute, wherever in the file the import stands."""
    package = f"jaxmps.{module}".rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def own_imports(module, tree):
    for name in imported_names(module, tree):
        if part_of(name) == "jaxmps":
            parts = name.split(".")[1:]
            prefixes = (parts[:length] for length in range(len(parts), -1, -1))
            files = (".".join([*p, *end]) for p in prefixes for end in ([], ["__init__"]))
            yield next(file for file in files if file in PATHS)


def upward_imports(module, tree):
    own = part_of(module)
    parts = {part_of(other) for other in own_imports(module, tree)}
    return {part for part in parts - {own} if RANK[part] >= RANK[own]}


def test_imports_run_one_way():
    assert {m: found for m, tree in TREES.items() if (found := upward_imports(m, tree))} == {}


@pytest.mark.parametrize(
    ("code", "part"),
    [
        ("def late():\n from .._selftest import cases", "_selftest"),
        ("import jaxmps._jax.call", "_jax"),
        ("from .. import loss", "__init__"),
    ],
)
def test_a_seeded_upward_import_is_found(code, part):
    assert upward_imports("_backends.cuda", ast.parse(code)) == {part}


def test_no_files_form_a_cycle():
    graph = {module: set(own_imports(module, tree)) - {module} for module, tree in TREES.items()}
    # Apple's interface makes the mirror of a graph a method of the nodes that it is built from.
    graph["mps._graph.nodes"].remove("mps._graph.training")
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(PATHS)


def users_of(*prefixes):
    return {
        part_of(module)
        for module, tree in TREES.items()
        for name in imported_names(module, tree)
        if f"{name}.".startswith(tuple(f"{prefix}." for prefix in prefixes))
    }


def test_who_may_use_which_part_of_jax():
    assert users_of("jax.interpreters", "jax.extend") == {"_jax", "_user_kernels", "_accelerate"}
    assert users_of("jax._src") == set()
    assert users_of("jax", "jaxlib").isdisjoint({"_plan", "_msl"})


def test_the_build_needs_only_the_standard_library():
    trees = {module: tree for module, tree in TREES.items() if part_of(module) == "_msl"}
    used = {part_of(name) for item in trees.items() for name in imported_names(*item)}
    assert used - sys.stdlib_module_names == {"jaxmps"}


def test_native_code_imports_no_python_module():
    sources = list((ROOT / "native" / "runtime").rglob("*.cc"))
    assert sources and not [path for path in sources if "import_(" in path.read_text()]


def compares_a_backends_name(node):
    if isinstance(node, ast.Compare | ast.MatchValue):
        return any(
            (isinstance(part, ast.Constant) and part.value in BACKEND_NAMES)
            or (isinstance(part, ast.Attribute) and ast.unparse(part).endswith("backend.name"))
            for part in ast.walk(node)
        )
    return False


def test_only_the_backends_know_one_another_by_name():
    assert compares_a_backends_name(ast.parse("x in ('cuda', 'tpu')", mode="eval").body)
    assert [
        f"{module}: {ast.unparse(node)}"
        for module, tree in TREES.items()
        if part_of(module) != "_backends"
        for node in ast.walk(tree)
        if compares_a_backends_name(node)
    ] == []


def annotations_in(tree):
    for node in ast.walk(tree):
        annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
        if annotation:
            yield annotation


def files_with_any(trees):
    return {
        module
        for module, tree in trees.items()
        for annotation in annotations_in(tree)
        if re.search(r"\bAny\b", ast.unparse(annotation))
    }


def test_any_stands_only_for_results_whose_type_is_known_at_run_time():
    """What a graph holds and returns depends on its nodes, and what `load` returns on the file."""
    assert files_with_any({"seeded": ast.parse("def f(x: list[Any]): ...")}) == {"seeded"}
    assert files_with_any(TREES) == {"mps._graph.graph", "mps._saving"}


def test_no_two_classes_have_one_name():
    """The frameworks' layers are named after the layers that they replace."""
    names = collections.Counter(
        node.name.lstrip("_")
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
        and not (
            module in ("nnx", "equinox") and node.name.endswith("Norm") and node.name[0] != "_"
        )
    )
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []
