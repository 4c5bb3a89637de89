"""Finds the *properties* of a site: whatever it has beyond plain arithmetic on one device.

Pattern matching ignores named axes, shardings, dtypes and the options of operations, so a match
does not prove that a replacement means the same. This module reads those from every node of a site,
and each replacement lists the ones that it supports. A site with any other property is not
replaced, and neither is one with an option that this module does not know.
"""

import enum
import math
from collections.abc import Collection, Iterable, Iterator, Set

import jax
import numpy as np

from .._checks import compute_dtype
from .graph import JaxprNode, JaxprValue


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
    RESHARDED = "it changes its sharding midway"
    SPLIT_REDUCTION = "the mesh splits an axis that it sums over"
    SPLIT_STATISTICS = "the mesh splits the statistics that it returns"
    GIVEN_STATISTICS = "only batch norm can take given statistics"
    RETURNED_STATISTICS = "something else uses one of its intermediate values"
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
    # These show in the results' types, which are read below.
    *("concrete_mesh", "dst_sharding", "out_sharding", "sharding"),
}
# The parameters of these are programs and derivative rules, which graph.py has checked.
_CALLS = ("gelu", "relu", "relu6")


def _is_unset(option: object) -> bool:
    return option is None or option is False or option == ()


def has_unknown_option(node: JaxprNode, root: JaxprNode) -> bool:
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


def auto_devices(root: JaxprNode, values: Iterable[JaxprValue]) -> int:
    """Returns the size of the Auto mesh that the values or the node are on, or else 1."""
    with root.equation.ctx.manager:
        meshes = {jax.sharding.get_abstract_mesh(), *(v.type.sharding.mesh for v in values)}
    return max(math.prod(mesh.shape[name] for name in mesh.auto_axes) for mesh in meshes)


def properties_of(nodes: Collection[JaxprNode], source: JaxprValue) -> Iterator[Property]:
    """`source` is the array that the site normalises, or from which its logits come."""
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
