"""A traced program as a graph that can be walked both ways, with its plain `jit`s opened."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var

from .calls import Program, body_in, opened, read
from .constants import Number, constant_of, folded


@dataclasses.dataclass(eq=False)
class Value:
    type: ShapedArray
    producer: "Node | None" = None
    constant: Number | None = None  # if every element is known to hold it
    users: "list[Node]" = dataclasses.field(default_factory=list)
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
    def sole_user(self) -> "Node | None":
        return self.users[0] if len(self.users) == 1 and not self.is_result else None


@dataclasses.dataclass(eq=False)
class Node:
    equation: JaxprEqn
    op: str  # the primitive's name, or another that calls.py gives it
    params: Mapping[str, Any]
    inputs: list[Value]
    calls: "tuple[Node, ...]"  # the opened ones around it, outermost first
    outputs: list[Value] = dataclasses.field(default_factory=list)
    position: int = -1  # in `Graph.nodes`

    @property
    def has_effects(self) -> bool:
        # Naming an axis counts as one in JAX, though it does nothing.
        return any(type(effect).__name__ != "NamedAxisEffect" for effect in self.equation.effects)


def _is_plain_jit(node: Node) -> bool:
    if node.op != "jit" or node.has_effects:
        return False
    shardings = (*node.params["in_shardings"], *node.params["out_shardings"])
    options = ("in_layouts", "out_layouts", "donated_invars", "compiler_options_kvs")
    is_placed = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    return not is_placed and not any(any(node.params[name]) for name in options)


class Graph:
    """Its nodes are in the program's order, without those that nothing needs."""

    def __init__(self, program: Program) -> None:
        self.known: dict[Value, object] = {}
        self.inputs = [Value(var.aval) for var in opened(program)[0].invars]  # type: ignore[arg-type]
        self.nodes: list[Node] = []
        self.results = self._read(program, self.inputs, ())
        for value in self.results:
            value.is_result = True
        self._drop_unused_nodes()

    def _known(self, aval: object, array: object) -> Value:
        value = Value(aval, constant=constant_of(array))  # type: ignore[arg-type]
        self.known[value] = array
        return value

    def _read(self, program: Program, inputs: list[Value], calls: tuple[Node, ...]) -> list[Value]:
        jaxpr, consts = opened(program)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, array in zip(jaxpr.constvars, consts, strict=True):
            values[var] = self._known(var.aval, array)

        def value_of(atom: Var | Literal) -> Value:
            return self._known(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            node = Node(equation, *read(equation), [*map(value_of, equation.invars)], calls)
            if node.op == "transparent" or _is_plain_jit(node):
                node.outputs = self._read(body_of_call(node), node.inputs, (*calls, node))
            else:
                node.outputs = [Value(var.aval, node) for var in equation.outvars]  # type: ignore[arg-type]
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


def body_of_call(call: Node) -> Program:
    return body_in(call.params)
