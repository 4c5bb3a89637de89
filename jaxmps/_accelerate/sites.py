"""Defines a *site*: a part of a program that one call of a jaxmps function could compute.

Pattern matching ignores named axes, shardings, dtypes and the options of operations, so a match
does not prove that a replacement means the same. Those are the site's *properties*: whatever it has
beyond plain arithmetic on one device. Each replacement lists the ones that it supports. A site with
any other property is not replaced, and neither is one with an option that we do not know.
"""

import abc
import dataclasses
import enum
import math
from collections.abc import Collection, Iterable, Iterator, Sequence, Set

import jax
import numpy as np

from .._checks import compute_dtype
from .._jax.sharding import names_in, shards_along, spec_after_reshape, spec_of
from .graph import Arrays, JaxprNode, JaxprValue, in_order, reachable
from .replay import Step, cast_like
from .terms import ELEMENTWISE
from .views import (
    Access,
    Arrangement,
    Axes,
    Chain,
    Digits,
    flat_index,
    is_view,
    size_of,
    split_by_axis,
)


class Property(enum.Enum):
    """Each value is the reason that `explain` gives if the replacement does not support it."""

    UNKNOWN_OPTION = "it has an option or a placement that no kernel supports"
    TOO_LONG = "it reduces over more elements than a kernel can count"
    WEAK_TYPE = "its result is weakly typed"
    FLOAT64 = "it widens its input to float64"
    UNCENTRED = "no kernel supports its axes without subtracting the mean"
    NAMED_AXIS = "only batch norm can take statistics over a named axis"
    SUM_OF_COPIES = "it sums over a named axis along which its input does not vary"
    MORE_VARYING = "its operands are not all split as its input is"
    LESS_VARYING = "one of its results is not split as its operands are"
    RESHARDED = "it changes its sharding midway"
    SPLIT_REDUCTION = "the mesh splits an axis that it sums over"
    SPLIT_STATISTICS = "the mesh splits the statistics that it returns"
    GIVEN_STATISTICS = "only batch norm can take given statistics"
    RETURNED_STATISTICS = "something else uses one of its intermediate values"
    TRACED_EPSILON = "only layer and RMS norm can take an epsilon that is traced"
    SUM_BEFORE = "only layer and RMS norm can fuse the sum before them"
    SHIFT = "layer and RMS norm cannot fuse a bias before them"
    RESIDUAL = "layer and RMS norm cannot fuse a residual after them"


def reason_against(unsupported: Set[Property]) -> str | None:
    return next((known.value for known in Property if known in unsupported), None)


# The parameters whose meaning terms.py, views.py or a site reads. Any other must be unset.
_UNDERSTOOD = {
    *("axes", "axis", "broadcast_dimensions", "dimension", "dimension_numbers", "dimensions"),
    *("dtype", "fill_value", "indices_are_sorted", "limit_indices", "mode", "new_dtype"),
    *("new_sizes", "permutation", "precision", "preferred_element_type", "shape", "slice_sizes"),
    *("start_indices", "strides", "unique_indices", "weak_type", "y"),
    *("index_dtype", "sizes"),
    *("batch_group_count", "feature_group_count", "lhs_dilation", "padding", "padding_config"),
    *("base_dilation", "rhs_dilation", "window_dilation", "window_dimensions", "window_strides"),
    # These show in the results' types, which are read below.
    *("concrete_mesh", "dst_sharding", "out_sharding", "sharding"),
}
# The parameters of these are programs and derivative rules, which graph.py has checked.
_CALLS = ("gelu", "relu", "relu6")
# The operations of which running averages are made.
_CHEAP = ELEMENTWISE | {"and", "gt", "min", "reduce_or", "scatter"}


def _is_unset(option: object) -> bool:
    return option is None or option is False or option == ()


def _has_unknown_option(node: JaxprNode, root: JaxprNode) -> bool:
    """`root` is the node whose position and metadata the replacement would take."""
    context = node.equation.ctx
    is_annotated = context.xla_metadata != root.equation.ctx.xla_metadata
    if is_annotated or getattr(context, "compute_type", None):
        return True
    options = (value for name, value in node.params.items() if name not in _UNDERSTOOD)
    return node.op not in _CALLS and not all(map(_is_unset, options))


def _is_placed_specially(value: JaxprValue) -> bool:
    """Whether it is in host memory, or has a sharding with reduced or unreduced axes."""
    manual, spec = value.type.manual_axis_type, value.type.sharding.spec
    is_unreduced = manual.unreduced or manual.reduced or spec.unreduced or spec.reduced
    return bool(is_unreduced) or value.type.memory_space != jax.memory.Space.Device


def arithmetic_type(nodes: Iterable[JaxprNode]) -> np.dtype:
    """Returns the dtype in which a replacement must compute to be as accurate as the nodes."""
    return compute_dtype(*(value.dtype for node in nodes for value in node.outputs))


def _auto_devices(root: JaxprNode, values: Iterable[JaxprValue]) -> int:
    """Returns the size of the Auto mesh that the values or the node are on, or else 1."""
    with root.equation.ctx.manager:
        meshes = {jax.sharding.get_abstract_mesh(), *(v.type.sharding.mesh for v in values)}
    return max(math.prod(mesh.shape[name] for name in mesh.auto_axes) for mesh in meshes)


def _properties_of(nodes: Collection[JaxprNode], source: JaxprValue) -> Iterator[Property]:
    """`source` is the array that the site works on, or from which its logits come."""
    varying = source.type.manual_axis_type.varying
    for node in nodes:
        if node.named_axes:
            yield Property.NAMED_AXIS
        if node.op == "psum_invariant" and not varying.issuperset(node.named_axes):
            yield Property.SUM_OF_COPIES
        if node.op == "reshard" and node.outputs[0].size >= source.size:
            yield Property.RESHARDED
    values = (value for node in nodes for value in (*node.inputs, *node.outputs))
    for value in (value for value in values if value.constant is None):
        if _is_placed_specially(value):
            yield Property.UNKNOWN_OPTION
        if not value.type.manual_axis_type.varying <= varying:
            yield Property.MORE_VARYING
    if arithmetic_type(nodes) == "float64" and source.dtype != "float64":
        yield Property.FLOAT64


@dataclasses.dataclass(frozen=True)
class Operand:
    """A value of the program, and how to rearrange it into the axes that a kernel takes."""

    value: JaxprValue
    arrangement: Arrangement

    @classmethod
    def of(cls, access: Access, axes: Axes, may_reshape: bool = False) -> "Operand | None":
        """`may_reshape` lets a sharded value split or merge axes, as long as it stays sharded."""
        value, arrangement = access.value, Arrangement.of(access.digits, axes)
        if arrangement is None:
            return None
        if (names := names_in(spec_of(value.type))) and not arrangement.keeps_axes(value.shape):
            kept = names_in(spec_after_reshape(value.type, arrangement.shape))
            if not may_reshape or not arrangement.is_reshape or kept != names:
                return None
        return cls(value, arrangement)

    @classmethod
    def best_of(cls, chain: Chain, axes: Axes, may_reshape: bool = False) -> "Operand | None":
        """Picks the cheapest view to read: the smallest, the narrowest, then the least reshaped."""
        usable = [*filter(None, (cls.of(access, axes, may_reshape) for access in reversed(chain)))]

        def effort(operand: Operand) -> tuple[int, int, bool]:
            value, arrangement = operand.value, operand.arrangement
            return value.size, value.dtype.itemsize, not arrangement.keeps_axes(value.shape)

        return min(usable, key=effort, default=None)

    @property
    def is_whole(self) -> bool:
        """Whether it varies along every axis, and so is not broadcast."""
        return self.value.size == size_of(flat_index(self.arrangement.target))

    def split_axes(self) -> dict[Digits, int]:
        """Returns the axes that an Explicit mesh shards, each with its number of shards."""
        axes = split_by_axis(self.arrangement.source, self.value.shape) or ()
        shards = {axis: shards_along(self.value.type, i) for i, axis in enumerate(axes)}
        return {axis: count for axis, count in shards.items() if count > 1}

    def spans(self, axis: Digits) -> bool:
        return any(digit in self.arrangement.source for digit in axis)

    def __call__(self, arrays: Arrays) -> jax.Array:
        return self.arrangement(arrays[self.value])


def rearranged(array: jax.Array, axes: Sequence[Digits], onto: Access) -> jax.Array:
    """Rearranges a kernel's result into the shape of a value of the program."""
    arrangement = Arrangement.of(flat_index(axes), onto.axes or (onto.digits,))
    assert arrangement
    return arrangement(array).reshape(onto.value.shape)


def nodes_between(result: JaxprValue, operands: Iterable[Chain | None]) -> frozenset[JaxprNode]:
    """Returns the nodes that compute the result from the operands, leaving out constants."""
    ends = {access.value for chain in operands for access in chain or ()}

    def producers(values: Iterable[JaxprValue]) -> list[JaxprNode]:
        return [v.producer for v in values if v.producer and v not in ends and v.constant is None]

    return frozenset(reachable(producers([result]), lambda node: producers(node.inputs)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Site(abc.ABC):
    origin: JaxprNode  # `explain` shows the source line of this node
    result: JaxprValue
    nodes: frozenset[JaxprNode]  # the nodes that the replacement makes unnecessary
    own_nodes: frozenset[JaxprNode] = frozenset()  # those of them that already call jaxmps

    @property
    def root(self) -> JaxprNode:
        """The replacement runs at the position of this node."""
        outputs = self.result, *self.by_products
        return in_order(value.producer for value in outputs if value.producer)[-1]

    @property
    @abc.abstractmethod
    def title(self) -> str:
        """Describes for `explain` what the program computes here."""

    @property
    @abc.abstractmethod
    def replacement(self) -> str:
        """Describes for `explain` the call that replaces it."""

    @property
    def by_products(self) -> Sequence[JaxprValue]:
        """The intermediate values that the replacement also returns, such as a norm's mean."""
        return ()

    @property
    def constants(self) -> Sequence[JaxprValue]:
        """The inputs that the replacement cannot differentiate. If they vary, the original runs."""
        return ()

    @abc.abstractmethod
    def inputs(self) -> list[JaxprValue]:
        """The values that the replacement reads, starting with x, the logits or hidden states."""

    @property
    @abc.abstractmethod
    def supported(self) -> Set[Property]:
        """The properties that the replacement supports. A site with any other is not replaced."""

    def properties(self) -> set[Property]:
        found = {*_properties_of(self.nodes, self.inputs()[0])}
        if any(_has_unknown_option(node, self.root) for node in self.nodes - self.own_nodes):
            found.add(Property.UNKNOWN_OPTION)
        if any(value.type.weak_type for value in (self.result, *self.by_products)):
            found.add(Property.WEAK_TYPE)
        return found

    @abc.abstractmethod
    def keeps_splits(self, devices: int) -> bool:
        """Whether the replacement needs no all-gather, however an Auto mesh of that size shards."""

    @abc.abstractmethod
    def run(self, arrays: Arrays) -> Sequence[jax.Array]:
        """Calls the replacement, and returns the result followed by the by-products."""

    def step(self) -> Step:
        outputs = [self.result, *self.by_products]

        def run(arrays: Arrays) -> list[jax.Array]:
            # The program's own promotions have passed JAX's checks already.
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                pairs = zip(self.run(arrays), outputs, strict=True)
            return [cast_like(array, value.type) for array, value in pairs]

        return Step(self.root, self.inputs(), outputs, run)

    def _outside_users(self, value: JaxprValue) -> Iterator[JaxprNode]:
        return (user for user in value.users if user not in self.nodes)

    def is_needed_outside(self, value: JaxprValue) -> bool:
        return value.is_result or any(self._outside_users(value))

    def _returned(self) -> set[JaxprValue]:
        """Returns the by-products and their views."""
        returned = {*self.by_products}
        for node in in_order(self.nodes):
            if returned.intersection(node.inputs) and is_view(node):
                returned.update(node.outputs)
        return returned

    def shares_a_value(self) -> bool:
        """Whether other code needs an intermediate value that the replacement does not return."""
        within = {value for node in self.nodes for value in node.outputs}
        return any(map(self.is_needed_outside, within - self._returned() - {self.result}))

    def obstacle(self) -> str | None:
        """Returns the reason why replacing the site could change the program, if there is one."""
        if self.shares_a_value():
            return Property.RETURNED_STATISTICS.value
        returned = self._returned()
        if returned.intersection(self.inputs()) or not self._can_wait(returned):
            return "one of its intermediate values is needed before its result"
        return self.why_unsupported()

    def why_unsupported(self) -> str | None:
        return reason_against(self.properties() - self.supported)

    def why_gathered(self) -> str | None:
        """Checks an Auto mesh that tracing can see. choice_by_use.py handles one that it cannot."""
        devices = _auto_devices(self.root, self.inputs())
        if devices > 1 and not self.keeps_splits(devices):
            return (
                "an Auto mesh may split an axis that the kernel would gather; "
                "use an Explicit mesh or shard_map"
            )
        return None

    def _can_wait(self, returned: set[JaxprValue]) -> bool:
        """Whether early users of the by-products, such as running averages, can run later."""
        users = (user for value in returned for user in self._outside_users(value))
        largest, end = max((v.size for v in self.by_products), default=0), self.root.position
        for node in reachable(users, lambda node: node.users if node.position < end else ()):
            if node in self.nodes:
                return False
            if node.position < end:
                # Heavier work could be part of another site, and the two might wait for each other.
                is_cheap = not node.has_effects and (node.op in _CHEAP or is_view(node))
                if not is_cheap or node.outputs[0].size > min(largest, self.result.size - 1):
                    return False
        return True


def described(value: JaxprValue, shape: Sequence[int] | None = None) -> str:
    return f"{value.dtype}[{','.join(map(str, value.shape if shape is None else shape))}]"
