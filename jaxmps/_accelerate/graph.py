"""Turns a jaxpr into a graph that can be walked from a value to its producer and to its users.

On the way, it inlines plain `jit`s and a few trusted `custom_jvp` functions, folds scalar
constants, and drops dead code, so that a formula looks the same however it was packaged.
"""

import dataclasses
import functools
import math
import operator
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike

Number = bool | int | float
Program = Jaxpr | ClosedJaxpr

PSUMS = ("psum", "psum_invariant")
_COPIES = ("broadcast_in_dim", "convert_element_type", "copy", "pvary", "reshape", "squeeze")
# Constant folding covers what libraries do with counts, epsilons and fixed indices.
_FOLDING_RULES: dict[str, Callable[..., ArrayLike]] = {
    **dict.fromkeys(_COPIES, lambda number: number),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "gt")},
    "div": np.divide,
    "sqrt": np.sqrt,
    "select_n": lambda which, *cases: cases[min(max(int(which), 0), len(cases) - 1)],
}
# With `jax_remat3`, `jax_custom_jvp3` or `jax_custom_vjp3`, these calls share one primitive, and
# differ in the class of its parameter. Each is treated as the primitive that it replaces.
_HIGH_LEVEL = {
    "RematTraced": "remat2",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
}
# A custom JVP rule can do anything, so we trust only those of these functions, from these packages.
# Those of the first dict become single operations, and those of the second are inlined.
_OPERATIONS = {"relu": "jax", "relu6": "jax"}
_TRANSPARENT = {
    "_logsumexp_impl": "jax",
    "_softmax": "jax",
    "weighted_logsoftmax": "optax",
    "train": "jaxmps",
}
_RULE_PARAMETERS = ("jvp_jaxpr_fun", "jvp_fun", "jvp_rule")


@dataclasses.dataclass(eq=False)
class JaxprValue:
    type: ShapedArray
    producer: "JaxprNode | None" = None
    constant: Number | None = None  # set if every element is known to equal it
    users: "list[JaxprNode]" = dataclasses.field(default_factory=list)
    is_result: bool = False
    integers: ArrayLike | None = None  # set for integers or flags that the program closes over

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def op(self) -> str | None:
        return self.producer.op if self.producer else None

    def made_by(self, *ops: str) -> "JaxprNode | None":
        """Returns its producer, if that is one of these operations."""
        return self.producer if self.op in ops else None

    @property
    def sole_user(self) -> "JaxprNode | None":
        return self.users[0] if len(self.users) == 1 and not self.is_result else None


class JaxprNode:
    def __init__(
        self, equation: JaxprEqn, inputs: list[JaxprValue], calls: "tuple[JaxprNode, ...]"
    ) -> None:
        self.equation, self.inputs = equation, inputs
        self.calls = calls  # the inlined calls around it, outermost first
        self.outputs: list[JaxprValue] = []
        self.position = -1  # in `JaxprGraph.nodes`
        primitive, self.params = equation.primitive.name, equation.params
        if (kind := type(self.params.get("_prim")).__name__) in _HIGH_LEVEL:
            primitive, self.params = _HIGH_LEVEL[kind], self.params["_prim"].params
            if "traced" in self.params:
                self.params = {**self.params, "call_jaxpr": self.params["traced"].jaxpr}
        self.op = _operation_of(primitive, self.params)

    @property
    def users(self) -> "list[JaxprNode]":
        return [user for value in self.outputs for user in value.users]

    @property
    def named_axes(self) -> list[Hashable]:
        """The vmap or mesh axes over which it sums, if it is a `psum`."""
        axes = self.params["axes"] if self.op in PSUMS else ()
        return [name for name in axes if not isinstance(name, int)]

    @property
    def has_effects(self) -> bool:
        # JAX counts the use of a named axis as an effect, though it has none.
        return any(type(effect).__name__ != "NamedAxisEffect" for effect in self.equation.effects)


Arrays = dict[JaxprValue, jax.Array]


def in_order(nodes: Iterable[JaxprNode]) -> list[JaxprNode]:
    return sorted(nodes, key=lambda node: node.position)


def reachable(
    start: Iterable[JaxprNode], step: Callable[[JaxprNode], Iterable[JaxprNode]]
) -> Iterator[JaxprNode]:
    """Yields the nodes and all that repeated steps lead to, once each and breadth first."""
    queue, seen = [*start], set()
    for node in queue:
        if node not in seen:
            seen.add(node)
            yield node
            queue += step(node)


def _is_plain_jit(node: JaxprNode) -> bool:
    """Whether it is a `jit` with no effects, shardings or options, which is safe to inline."""
    if node.op != "jit" or node.has_effects:
        return False
    shardings = (*node.params["in_shardings"], *node.params["out_shardings"])
    options = ("in_layouts", "out_layouts", "donated_invars", "compiler_options_kvs")
    is_placed = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    return not is_placed and not any(any(node.params[name]) for name in options)


class JaxprGraph:
    """Its `nodes` are in the program's order."""

    def __init__(self, program: Program) -> None:
        self.constants: Arrays = {}  # the literals, and the arrays that the program closes over
        self.inputs = [JaxprValue(var.aval) for var in _unpacked(program)[0].invars]  # type: ignore[arg-type]
        self.nodes: list[JaxprNode] = []
        self.results = self._inline(program, self.inputs, ())
        for value in self.results:
            value.is_result = True
        self._drop_unused_nodes()

    def _constant(self, aval: AbstractValue, array: ArrayLike) -> JaxprValue:
        value = JaxprValue(aval, constant=_constant_of(array))  # type: ignore[arg-type]
        is_known = not isinstance(array, jax.core.Tracer | jax.Ref)
        if is_known and _is_real(value.dtype) and not jnp.issubdtype(value.dtype, jnp.floating):
            value.integers = array
        self.constants[value] = cast(jax.Array, array)
        return value

    def _inline(
        self, program: Program, inputs: list[JaxprValue], calls: tuple[JaxprNode, ...]
    ) -> list[JaxprValue]:
        jaxpr, consts = _unpacked(program)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, array in zip(jaxpr.constvars, consts, strict=True):
            values[var] = self._constant(var.aval, array)

        def value_of(atom: Var | Literal) -> JaxprValue:
            return values[atom] if isinstance(atom, Var) else self._constant(atom.aval, atom.val)

        for equation in jaxpr.eqns:
            node = JaxprNode(equation, [*map(value_of, equation.invars)], calls)
            if node.op == "transparent" or _is_plain_jit(node):
                node.outputs = self._inline(body_in(node.params), node.inputs, (*calls, node))
            else:
                node.outputs = [JaxprValue(var.aval, node) for var in equation.outvars]  # type: ignore[arg-type]
                if node.inputs and not equation.primitive.multiple_results:
                    (output,), numbers = node.outputs, [value.constant for value in node.inputs]
                    output.constant = _folded(node.op, numbers, getattr(output.type, "dtype", None))
                self.nodes.append(node)
            values.update(zip(equation.outvars, node.outputs, strict=True))
        return [*map(value_of, jaxpr.outvars)]

    def _drop_unused_nodes(self) -> None:
        used = []
        for node in reversed(self.nodes):
            if node.has_effects or any(value.users or value.is_result for value in node.outputs):
                used.append(node)
                for value in node.inputs:
                    value.users.append(node)
        self.nodes = used[::-1]
        for position, node in enumerate(self.nodes):
            node.position = position


def _unpacked(program: Program) -> tuple[Jaxpr, list[ArrayLike]]:
    """Returns the jaxpr and its constants."""
    return (program.jaxpr, program.consts) if isinstance(program, ClosedJaxpr) else (program, [])


def source_of(program: Program) -> tuple[str, Path]:
    """Returns the name and the file of the function that was traced."""
    name, _, place = (_unpacked(program)[0].debug_info.func_src_info or "").partition(" at ")
    return name, Path(place.rpartition(":")[0])


def body_in(params: Mapping[str, object]) -> Program:
    body = params["jaxpr" if "jaxpr" in params else "call_jaxpr"]
    assert isinstance(body, Program)
    return body


def closed_over(function: types.FunctionType) -> list[object]:
    """Returns the values of the function's free variables, skipping unassigned ones."""
    unassigned = types.CellType()
    return [cell.cell_contents for cell in function.__closure__ or () if cell != unassigned]


def _functions_in(rule: object, seen: set[int]) -> Iterator[types.FunctionType]:
    """Finds the Python functions inside the closures and wrappers that JAX puts around a rule."""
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
    """Whether the package wrote both the function and its JVP rule, which a user can override."""
    file = source_of(body_in(params))[1]
    if not _is_in(file, package):
        return False
    functions = _functions_in([params.get(name) for name in _RULE_PARAMETERS], set())
    files = {Path(function.__code__.co_filename) for function in functions}
    return file in files and all(_is_in(other, "jax") for other in files - {file})


def _is_plugins_gelu(body: Program) -> bool:
    """jax-mps replaces `jax.nn.gelu` with a `custom_vjp` around a primitive of its own."""
    return [equation.primitive.name for equation in _unpacked(body)[0].eqns] == ["mps.gelu"]


def _operation_of(primitive: str, params: Mapping[str, object]) -> str:
    """Returns the primitive, a name in `_OPERATIONS`, or "transparent" for a call to inline."""
    if primitive == "custom_vjp_call" and _is_plugins_gelu(body_in(params)):
        return "gelu"
    if primitive == "custom_jvp_call":
        name = source_of(body_in(params))[0]
        if (package := (_OPERATIONS | _TRANSPARENT).get(name)) and _has_own_rule(params, package):
            return name if name in _OPERATIONS else "transparent"
    return primitive


def _is_real(dtype: object) -> TypeGuard[np.dtype]:
    kinds = (jnp.floating, jnp.integer, jnp.bool_)
    return isinstance(dtype, np.dtype) and any(jnp.issubdtype(dtype, kind) for kind in kinds)


def rounded(number: ArrayLike, dtype: np.dtype) -> Number:
    with np.errstate(all="ignore"):
        return np.asarray(number).astype(dtype).item()


def _constant_of(array: ArrayLike) -> Number | None:
    """Returns the number that a literal or a closed-over array holds, if it is a known scalar."""
    aval = jax.typeof(array)
    if isinstance(array, jax.core.Tracer | jax.Ref) or getattr(aval, "shape", None) != ():
        return None
    return rounded(array, aval.dtype) if _is_real(aval.dtype) else None


def _folded(primitive: str, operands: Sequence[Number | None], dtype: object) -> Number | None:
    if primitive not in _FOLDING_RULES or None in operands or not _is_real(dtype):
        return None
    with np.errstate(all="ignore"):
        return rounded(_FOLDING_RULES[primitive](*operands), dtype)
