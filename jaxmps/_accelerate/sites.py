"""A part of a program that one of jaxmps's functions could compute."""

import abc
import dataclasses
from collections.abc import Iterable, Iterator, Sequence, Set

import jax

from .._jax.sharding import shards_along, spec_of
from .digits import Arrangement, Axes, Digits, by_axis, joined, size_of
from .graph import JaxprNode, JaxprValue
from .properties import Property, auto_devices, has_unknown_option, properties_of, reason_against
from .replay import Arrays, Step, conformed
from .terms import ELEMENTWISE
from .views import Access, Chain, beneath

# What running averages are made of.
_LIGHT = ELEMENTWISE | {"and", "gt", "min", "reduce_or", "scatter"}


@dataclasses.dataclass(frozen=True)
class Operand:
    """A value of the program, and how to bring it onto a kernel's axes."""

    value: JaxprValue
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

    def split_axes(self) -> dict[Digits, int]:
        """The value's axes that an Explicit mesh splits, each with its number of shards."""
        axes = by_axis(self.arrangement.source, self.value.shape) or ()
        shards = {axis: shards_along(self.value.type, i) for i, axis in enumerate(axes)}
        return {axis: count for axis, count in shards.items() if count > 1}

    def spans(self, axis: Digits) -> bool:
        return any(digit in self.arrangement.source for digit in axis)

    def __call__(self, arrays: Arrays) -> jax.Array:
        return self.arrangement(arrays[self.value])


def moved(array: jax.Array, axes: Sequence[Digits], onto: Access) -> jax.Array:
    """From a kernel's axes onto those of a value of the program."""
    arrangement = Arrangement.of(joined(axes), onto.axes or (onto.digits,))
    assert arrangement
    return arrangement(array).reshape(onto.value.shape)


def nodes_between(result: JaxprValue, operands: Iterable[Chain | None]) -> frozenset[JaxprNode]:
    """Those that compute the result from the operands, leaving out constants."""
    ends = {access.value for chain in operands for access in chain or ()}
    nodes: set[JaxprNode] = set()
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


def is_view(node: JaxprNode) -> bool:
    return len(node.outputs) == 1 and beneath(Access.whole(node.outputs[0])) is not None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Site(abc.ABC):
    origin: JaxprNode  # whose source line is shown
    result: JaxprValue
    nodes: frozenset[JaxprNode]  # whose work it takes over

    @property
    def root(self) -> JaxprNode:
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
    def by_products(self) -> Sequence[JaxprValue]:
        """The values on the way to the result that the call gives too."""
        return ()

    @abc.abstractmethod
    def inputs(self) -> list[JaxprValue]:
        """The first is the array that it normalises, or from which its logits come."""

    @property
    @abc.abstractmethod
    def honoured(self) -> Set[Property]:
        """The properties that the replacement is known to keep. Any other leaves the site alone."""

    def properties(self) -> set[Property]:
        found = {*properties_of(self.nodes, self.inputs()[0])}
        if any(has_unknown_option(node, self.root) for node in self.written_nodes):
            found.add(Property.UNKNOWN_OPTION)
        if any(value.type.weak_type for value in (self.result, *self.by_products)):
            found.add(Property.WEAK_TYPE)
        return found

    @property
    def written_nodes(self) -> Set[JaxprNode]:
        """Those that are the program's own arithmetic, and not part of a call to jaxmps."""
        return self.nodes

    @abc.abstractmethod
    def keeps_splits(self, devices: int) -> bool:
        """Whether the replacement gathers nothing, however an Auto mesh of that size splits it."""

    @abc.abstractmethod
    def run(self, arrays: Arrays) -> Sequence[jax.Array]:
        """The result and the by-products."""

    def step(self) -> Step:
        outputs = [self.result, *self.by_products]

        def run(arrays: Arrays) -> list[jax.Array]:
            # The program's own promotions have passed JAX's checks already.
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                pairs = zip(self.run(arrays), outputs, strict=True)
            return [conformed(array, value.type) for array, value in pairs]

        return Step(self.root, self.inputs(), outputs, run)

    def _outside_users(self, value: JaxprValue) -> Iterator[JaxprNode]:
        return (user for user in value.users if user not in self.nodes)

    def is_needed_outside(self, value: JaxprValue) -> bool:
        return value.is_result or any(self._outside_users(value))

    def _given(self) -> set[JaxprValue]:
        """The by-products and their views."""
        given = {*self.by_products}
        for node in sorted(self.nodes, key=lambda node: node.position):
            if given.intersection(node.inputs) and is_view(node):
                given.update(node.outputs)
        return given

    def shares_a_value(self) -> bool:
        """Whether something else needs a value within it that the replacement does not give."""
        within = {value for node in self.nodes for value in node.outputs}
        return any(map(self.is_needed_outside, within - self._given() - {self.result}))

    def obstacle(self) -> str | None:
        """Why the replacement could change what the program means."""
        if self.shares_a_value():
            return "something else uses one of its intermediate values"
        given = self._given()
        if given.intersection(self.inputs()) or not self._can_wait(given):
            return "one of its intermediate values is needed before its result"
        return reason_against(self.properties() - self.honoured)

    def why_gathered(self) -> str | None:
        """For an Auto mesh that tracing shows. choice_by_use.py deals with one that it does not."""
        devices = auto_devices(self.root, self.inputs())
        if devices > 1 and not self.keeps_splits(devices):
            return (
                "an Auto mesh may split an axis that the kernel would gather; "
                "use an Explicit mesh or shard_map"
            )
        return None

    def _can_wait(self, given: set[JaxprValue]) -> bool:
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


def described(value: JaxprValue, shape: Sequence[int] | None = None) -> str:
    return f"{value.dtype}[{','.join(map(str, value.shape if shape is None else shape))}]"
