"""Reads the equations that call a program, and tells whose derivative rule a call has."""

import functools
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

Program = Jaxpr | ClosedJaxpr

# With `jax_remat3`, `jax_custom_jvp3` or `jax_custom_vjp3`, these calls share one primitive, whose
# parameter has one of these classes. They are read as the primitives that they replace.
_HIGH_LEVEL = {
    "RematTraced": "remat2",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
}
# A derivative rule can be anything, so only these functions' are understood, by package. The first
# are read as operations, and the second as their bodies.
_OPERATIONS = {"relu": "jax", "relu6": "jax"}
_TRANSPARENT = {"_logsumexp_impl": "jax", "weighted_logsoftmax": "optax", "train": "jaxmps"}
_RULE_PARAMETERS = ("jvp_jaxpr_fun", "jvp_fun", "jvp_rule")


def opened(program: Program) -> tuple[Jaxpr, list[object]]:
    """The program and its constants."""
    return (program.jaxpr, program.consts) if isinstance(program, ClosedJaxpr) else (program, [])


def source_of(program: Program) -> tuple[str, Path]:
    """The name and file of the function that was traced."""
    name, _, place = (opened(program)[0].debug_info.func_src_info or "").partition(" at ")
    return name, Path(place.rpartition(":")[0])


def body_in(params: Mapping[str, object]) -> Program:
    body = params["jaxpr" if "jaxpr" in params else "call_jaxpr"]
    assert isinstance(body, Program)
    return body


def closed_over(function: types.FunctionType) -> list[object]:
    """The values of its free variables, apart from those that have none yet."""
    unassigned = types.CellType()
    return [cell.cell_contents for cell in function.__closure__ or () if cell != unassigned]


def _functions_in(rule: object, seen: set[int]) -> Iterator[types.FunctionType]:
    """JAX wraps a rule in closures, and in objects that have it as `f`."""
    if id(rule) in seen:
        return
    seen.add(id(rule))
    parts: list[object] = []
    if isinstance(rule, types.FunctionType):
        yield rule
        parts = closed_over(rule)
    elif isinstance(rule, functools.partial):
        parts = [rule.func, *rule.args]
    elif isinstance(rule, tuple | list):
        parts = [*rule]
    elif type(rule).__name__ == "WrappedFun":
        parts = [rule.f]  # type: ignore[attr-defined]
    for part in parts:
        yield from _functions_in(part, seen)


def _is_in(file: Path, package: str) -> bool:
    folders = getattr(sys.modules.get(package), "__path__", ())
    return any(file.is_relative_to(folder) for folder in folders)


def _has_own_rule(params: Mapping[str, object], package: str) -> bool:
    """Whether the package wrote both the function and the rule, which a user can replace."""
    file = source_of(body_in(params))[1]
    if not _is_in(file, package):
        return False
    functions = _functions_in([params.get(name) for name in _RULE_PARAMETERS], set())
    files = {Path(function.__code__.co_filename) for function in functions}
    return file in files and all(_is_in(other, "jax") for other in files - {file})


def _is_plugins_gelu(body: Program) -> bool:
    """jax-mps replaces `jax.nn.gelu` with a `custom_vjp` around a primitive of its own."""
    return [equation.primitive.name for equation in opened(body)[0].eqns] == ["mps.gelu"]


def read(equation: JaxprEqn) -> tuple[str, Mapping[str, object]]:
    """The name of its operation, and the parameters. The name "transparent" means its body."""
    op, params = equation.primitive.name, equation.params
    if (kind := type(params.get("_prim")).__name__) in _HIGH_LEVEL:
        op, params = _HIGH_LEVEL[kind], params["_prim"].params
        if "traced" in params:
            params = {**params, "call_jaxpr": params["traced"].jaxpr}
    if op == "custom_vjp_call" and _is_plugins_gelu(body_in(params)):
        return "gelu", params
    if op == "custom_jvp_call":
        name = source_of(body_in(params))[0]
        if (package := (_OPERATIONS | _TRANSPARENT).get(name)) and _has_own_rule(params, package):
            return name if name in _OPERATIONS else "transparent", params
    return op, params
