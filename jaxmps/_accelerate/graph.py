"""A traced program as a graph that can be walked both ways, with its plain `jit`s opened."""

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var

from .calls import Program, body_in, opened, read

Number = bool | int | float

_COPIES = ("broadcast_in_dim", "convert_element_type", "copy", "pvary", "reshape", "squeeze")
# What the libraries do with counts, epsilons and fixed indices.
_RULES: dict[str, Callable[..., object]] = {
    **dict.fromkeys(_COPIES, lambda number: number),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "gt")},
    "div": np.divide,
    "sqrt": np.sqrt,
    "select_n": lambda which, *cases: cases[min(max(int(which), 0), len(cases) - 1)],
}


def _is_real(dtype: object) -> TypeGuard[np.dtype]:
    kinds = (jnp.floating, jnp.integer, jnp.bool_)
    return isinstance(dtype, np.dtype) and any(jnp.issubdtype(dtype, kind) for kind in kinds)


def rounded(number: object, dtype: np.dtype) -> Number:
    with np.errstate(all="ignore"):
        return np.asarray(number).astype(dtype).item()


def constant_of(array: object) -> Number | None:
    """Of a literal, or an array that a function closes over."""
    aval = jax.typeof(array)
    if isinstance(array, jax.core.Tracer | jax.Ref) or getattr(aval, "shape", None) != ():
        return None
    return rounded(array, aval.dtype) if _is_real(aval.dtype) else None


def folded(primitive: str, operands: Sequence[Number | None], dtype: object) -> Number | None:
    if primitive not in _RULES or None in operands or not _is_real(dtype):
        return None
    with np.errstate(all="ignore"):
        return rounded(_RULES[primitive](*operands), dtype)


@dataclasses.dataclass(eq=False)
class JaxprValue:
    type: ShapedArray
    producer: "JaxprNode | None" = None
    constant: Number | None = None  # if every element is known to hold it
    users: "list[JaxprNode]" = dataclasses.field(default_factory=list)
    is_result: bool = False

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

    @property
    def sole_user(self) -> "JaxprNode | None":
        return self.users[0] if len(self.users) == 1 and not self.is_result else None


@dataclasses.dataclass(eq=False)
class JaxprNode:
    equation: JaxprEqn
    op: str  # the primitive's name, or another that calls.py gives it
    params: Mapping[str, Any]
    inputs: list[JaxprValue]
    calls: "tuple[JaxprNode, ...]"  # the opened ones around it, outermost first
    outputs: list[JaxprValue] = dataclasses.field(default_factory=list)
    position: int = -1  # in `JaxprGraph.nodes`

    @property
    def has_effects(self) -> bool:
        # Naming an axis counts as one in JAX, though it does nothing.
        return any(type(effect).__name__ != "NamedAxisEffect" for effect in self.equation.effects)


def _is_plain_jit(node: JaxprNode) -> bool:
    if node.op != "jit" or node.has_effects:
        return False
    shardings = (*node.params["in_shardings"], *node.params["out_shardings"])
    options = ("in_layouts", "out_layouts", "donated_invars", "compiler_options_kvs")
    is_placed = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    return not is_placed and not any(any(node.params[name]) for name in options)


class JaxprGraph:
    """Its nodes are in the program's order, without those that nothing needs."""

    def __init__(self, program: Program) -> None:
        self.known: dict[JaxprValue, object] = {}
        self.inputs = [JaxprValue(var.aval) for var in opened(program)[0].invars]  # type: ignore[arg-type]
        self.nodes: list[JaxprNode] = []
        self.results = self._read(program, self.inputs, ())
        for value in self.results:
            value.is_result = True
        self._drop_unused_nodes()

    def _known(self, aval: object, array: object) -> JaxprValue:
        value = JaxprValue(aval, constant=constant_of(array))  # type: ignore[arg-type]
        self.known[value] = array
        return value

    def _read(
        self, program: Program, inputs: list[JaxprValue], calls: tuple[JaxprNode, ...]
    ) -> list[JaxprValue]:
        jaxpr, consts = opened(program)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, array in zip(jaxpr.constvars, consts, strict=True):
            values[var] = self._known(var.aval, array)

        def value_of(atom: Var | Literal) -> JaxprValue:
            return self._known(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            node = JaxprNode(equation, *read(equation), [*map(value_of, equation.invars)], calls)
            if node.op == "transparent" or _is_plain_jit(node):
                node.outputs = self._read(body_of_call(node), node.inputs, (*calls, node))
            else:
                node.outputs = [JaxprValue(var.aval, node) for var in equation.outvars]  # type: ignore[arg-type]
                if node.inputs and not equation.primitive.multiple_results:
                    (output,), numbers = node.outputs, [value.constant for value in node.inputs]
                    output.constant = folded(node.op, numbers, getattr(output.type, "dtype", None))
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


def body_of_call(call: JaxprNode) -> Program:
    return body_in(call.params)
