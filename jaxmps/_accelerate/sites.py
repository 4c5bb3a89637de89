"""A part of a program that one of jaxmps's functions could compute."""

import abc
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import jax

from .._jax.graph import Node, Value
from .._jax.replay import Arrays, Step, conformed
from .._jax.sharding import spec_of
from .digits import Arrangement, Axes, Digits, joined, size_of
from .terms import ELEMENTWISE
from .views import Access, Chain, beneath

# What running averages are made of.
_LIGHT = ELEMENTWISE | {"and", "gt", "reduce_or", "scatter"}


@dataclasses.dataclass(frozen=True)
class Operand:
    """A value of the program, and how to bring it onto a kernel's axes."""

    value: Value
    arrangement: Arrangement

    @classmethod
    def of(cls, access: Access, axes: Axes) -> "Operand | None":
        arrangement = Arrangement.of(access.digits, axes)
        if arrangement is None:
            return None
        # JAX cannot tell how most reshapes are sharded.
        if any(spec_of(access.value.type)) and not arrangement.keeps_axes(access.value.shape):
            return None
        return cls(access.value, arrangement)

    @classmethod
    def best_of(cls, chain: Chain, axes: Axes) -> "Operand | None":
        """As it was computed, before any widening or broadcast, unless that takes more moves."""
        usable = [found for access in reversed(chain) if (found := cls.of(access, axes))]

        def effort(operand: Operand) -> tuple[int, int, bool]:
            value, arrangement = operand.value, operand.arrangement
            return value.size, value.dtype.itemsize, not arrangement.keeps_axes(value.shape)

        return min(usable, key=effort, default=None)

    @property
    def is_whole(self) -> bool:
        """Whether it varies along every axis."""
        return self.value.size == size_of(joined(self.arrangement.target))

    def spans(self, axis: Digits) -> bool:
        return any(digit in self.arrangement.source for digit in axis)

    def __call__(self, arrays: Arrays) -> jax.Array:
        return self.arrangement(arrays[self.value])


def moved(array: jax.Array, axes: Sequence[Digits], onto: Access) -> jax.Array:
    """From a kernel's axes onto those of a value of the program."""
    arrangement = Arrangement.of(joined(axes), onto.axes or (onto.digits,))
    assert arrangement
    return arrangement(array).reshape(onto.value.shape)


def nodes_between(result: Value, operands: Iterable[Chain | None]) -> frozenset[Node]:
    """Those that compute the result from the operands, leaving out constants."""
    ends = {access.value for chain in operands for access in chain or ()}
    nodes: set[Node] = set()
    pending = [result]
    while pending:
        value = pending.pop()
        if value in ends or value.constant is not None or not value.producer:
            continue
        if value.producer in nodes:
            continue
        nodes.add(value.producer)
        pending += value.producer.inputs
    return frozenset(nodes)


def is_view(node: Node) -> bool:
    return len(node.outputs) == 1 and beneath(Access.whole(node.outputs[0])) is not None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Site(abc.ABC):
    origin: Node  # whose source line is shown
    result: Value
    nodes: frozenset[Node]  # whose work it takes over

    @property
    def root(self) -> Node:
        assert self.result.producer
        return self.result.producer

    @property
    @abc.abstractmethod
    def title(self) -> str:
        """What the program computes here, and on what."""

    @property
    @abc.abstractmethod
    def replacement(self) -> str:
        """The call that stands in."""

    @property
    def by_products(self) -> Sequence[Value]:
        """The values on the way to the result that the call gives too."""
        return ()

    @abc.abstractmethod
    def inputs(self) -> list[Value]: ...

    @abc.abstractmethod
    def run(self, arrays: Arrays) -> Sequence[jax.Array]:
        """The result and the by-products."""

    def step(self) -> Step:
        outputs = [self.result, *self.by_products]

        def run(arrays: Arrays) -> list[jax.Array]:
            pairs = zip(self.run(arrays), outputs, strict=True)
            return [conformed(array, value.type) for array, value in pairs]

        return Step(self.root, self.inputs(), outputs, run)

    def _outside_users(self, value: Value) -> Iterator[Node]:
        return (user for user in value.users if user not in self.nodes)

    def is_needed_outside(self, value: Value) -> bool:
        return value.is_result or any(self._outside_users(value))

    def _given(self) -> set[Value]:
        """The by-products and their views."""
        given = {*self.by_products}
        for node in sorted(self.nodes, key=lambda node: node.position):
            if given.intersection(node.inputs) and is_view(node):
                given.update(node.outputs)
        return given

    def obstacle(self) -> str | None:
        """Why the program around it rules the replacement out."""
        given = self._given()
        for value in (value for node in self.nodes for value in node.outputs):
            if value is not self.result and value not in given and self.is_needed_outside(value):
                return "something else uses a value within it"
        if given.intersection(self.inputs()) or not self._can_wait(given):
            return "a value within it is needed before its result"
        varying = [value.type.manual_axis_type.varying for value in self.inputs()]
        if self.by_products and frozenset().union(*varying) != varying[0]:
            return "its operands are not all split as its input is"
        if self.result.type.weak_type:
            return "its result is weakly typed"
        return None

    def _can_wait(self, given: set[Value]) -> bool:
        """Whether what uses the by-products early, as a running average does, can come later."""
        pending = [user for value in given for user in self._outside_users(value)]
        largest, seen = max((value.size for value in self.by_products), default=0), set()
        while pending:
            node = pending.pop()
            if node in self.nodes or (node.has_effects and node.position < self.root.position):
                return False
            if node.position < self.root.position and node not in seen:
                # Anything more could be part of another site, and each might wait for the other.
                is_light = node.op in _LIGHT or is_view(node)
                if not is_light or node.outputs[0].size > min(largest, self.result.size - 1):
                    return False
                seen.add(node)
                pending += node.outputs[0].users
        return True


def described(value: Value, shape: Sequence[int] | None = None) -> str:
    return f"{value.dtype}[{','.join(map(str, value.shape if shape is None else shape))}]"
