"""Turns the program's own calls of jaxmps's norms into sites, to fuse their neighbours too."""

import dataclasses
import math
from collections.abc import Hashable, Sequence

import jax

from .._jax.stages import Forward
from .._ops.activation import Activation
from .._ops.norm.channel_operations import Normalize, NormalizeBatch, NormalizeImage
from .._ops.norm.moments import Moments
from .._ops.norm.row_norms import RowNorm
from .._ops.norm.spec import BRANCH_PARTS
from .graph import JaxprGraph, JaxprNode, JaxprValue
from .norm_site import NormSite
from .terms import axis_size
from .views import Access, Chain, Digit, Digits, chain, flat_index, row_major

_NEUTRAL = {"gamma": 1, "beta": 0}
_ARGUMENTS = ("x", "branch", "gamma", "beta", "residual", "mask", "mean", "variance", *BRANCH_PARTS)


def _of_primitive(node: JaxprNode) -> NormSite | None:
    stage, batch = node.params["stage"], range(node.params["batch_rank"])
    operation = stage.operation
    kinds = (Normalize, NormalizeBatch, NormalizeImage, RowNorm)
    if not isinstance(stage, Forward) or stage.save or not isinstance(operation, kinds):
        return None
    (inputs,), (y, *more) = jax.tree.unflatten(stage.structure, node.inputs), node.outputs
    spec = operation.spec
    whole, axes = Access.whole(y), row_major(y.shape)
    channel_axis = len(batch) + getattr(spec, "channel_axis", 0)

    arrays: dict[str, Chain] = {}
    for name in _ARGUMENTS:
        value = getattr(inputs, name, None)
        if value is not None and (name not in _NEUTRAL or value.constant != _NEUTRAL[name]):
            is_vector = len(value.shape) < len(y.shape)
            access = whole.of_operand(value, [*batch, channel_axis] if is_vector else None)
            assert access
            arrays[name] = chain(access, exact=True)

    extras: dict[Access, str] = {}
    if isinstance(operation, RowNorm):
        kept = flat_index(axes[:-1])
        extras = {Access.whole(total): "total" for total in more}
        if extras:
            arrays |= {name: arrays[name][:1] for name in ("x", "branch")}
    elif isinstance(operation, Normalize):
        kept = axes[channel_axis]
    else:
        groups = _groups(axes[channel_axis], operation.spec.group_size)
        kept = flat_index([*axes[: len(batch)], groups])
        extras = _moments(more, kept)
    leaky_relu = ("leaky_relu", spec.negative_slope)
    activations: dict[str, Activation] = {"identity": None, "leaky_relu": leaky_relu}
    return NormSite(
        origin=node,
        result=y,
        nodes=frozenset([node]),
        arrays=arrays,
        kept=kept,
        epsilon=spec.epsilon,
        is_centred=getattr(spec, "centred", True),
        activation=activations.get(spec.activation, spec.activation),
        extras=extras,
        backend=stage.request.name if stage.request else None,
        own_nodes=frozenset([node]),
    )


def _groups(channels: Digits, group_size: int) -> Digits:
    groups = (Digit(0, d.unit * group_size, d.size // group_size) for d in channels)
    return tuple(digit for digit in groups if digit.size != 1)


def _moments(values: Sequence[JaxprValue], kept: Digits) -> dict[Access, str]:
    pairs = zip(values, Moments._fields, strict=False)
    return {Access(value, kept): name for value, name in pairs if value.users or value.is_result}


def _named_axes(node: JaxprNode) -> list[Hashable] | None:
    """Returns the axes over which the node is a collective. None if it uses index groups."""
    if node.params.get("axis_index_groups"):
        return None
    if node.op == "jaxmps_reduce_over":
        return [node.params["axis_name"]]
    return node.named_axes


def _over_named_axes(graph: JaxprGraph, normalize: NormSite, call: JaxprNode) -> NormSite | None:
    """Makes one site of `named_axes.train`, which measures, merges statistics and normalises."""
    nodes = [node for node in graph.nodes if call in node.calls]
    names = [*map(_named_axes, nodes)]
    mean = normalize.arrays["mean"][0]
    spec = normalize.origin.params["stage"].operation.spec
    if None in names or mean.digits != normalize.kept or spec.group_size != 1:
        return None
    sizes = {
        n: axis_size(node, n) for node, own in zip(nodes, names, strict=True) for n in own or ()
    }
    # An inner `vmap` that maps no operand counts in `spec.elements`, but leaves no axis to find.
    if spec.elements * mean.value.size != normalize.result.size * math.prod(sizes.values()):
        return None
    arrays = {n: c for n, c in normalize.arrays.items() if n not in ("mean", "variance")}
    ends = {access.value for found in arrays.values() for access in found}
    views = {user for user in nodes if {*user.outputs} <= ends}
    extras = _moments(call.outputs[1:], normalize.kept)
    if any(access.value.size != mean.value.size for access in extras):
        return None
    so_far = frozenset(node for node in nodes if node.position <= normalize.origin.position)
    return dataclasses.replace(
        normalize,
        nodes=so_far - views,
        own_nodes=so_far,
        arrays=arrays,
        extras=extras,
        axis_names=tuple(sizes),
    )


def own_norm_at(graph: JaxprGraph, node: JaxprNode) -> NormSite | None:
    if node.op != "jaxmps_forward" or not (site := _of_primitive(node)):
        return None
    if node.calls and node.calls[-1].op == "transparent":
        return _over_named_axes(graph, site, node.calls[-1])
    return site
