"""Finds upsampling and padding, and lists them with the pools."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from .._ops.resample import Bilinear, Replicate, Replication
from .constants import MOST_ELEMENTS, evaluated
from .copies import Copy, copies_in
from .graph import JaxprGraph, JaxprNode, JaxprValue
from .pools import pool_at
from .resizing_site import ImageAxes, NearMiss, ResizingSite, nodes_from
from .sites import Site, described
from .views import is_float

# The jitted functions behind `jax.image.resize` and `jnp.pad`.
_RESIZE, _PAD = "_resize", "_pad"


def _library_call(node: JaxprNode | None) -> JaxprNode | None:
    """The call of `jax.image.resize` or `jnp.pad` that the node is part of."""
    calls = node.calls if node else ()
    return next((call for call in calls if call.params.get("name") in (_RESIZE, _PAD)), None)


def _splits_a_call(site: ResizingSite) -> bool:
    """Whether it is only part of a resize or a pad, whose rest the kernels cannot do."""
    calls = set(filter(None, map(_library_call, site.nodes)))
    users = (user for user in site.result.users if user.op != "transpose")
    return not calls.isdisjoint(map(_library_call, [site.x.producer, *users]))


def _bilinear_factor(weights: np.ndarray) -> int | None:
    """`weights` has a row for each pixel of x, and a column for each of the result."""
    size = len(weights)
    factor, rest = divmod(weights.shape[1], size)
    if rest or factor < 2:
        return None
    positions = ((np.arange(size * factor) + 0.5) / factor - 0.5).clip(0, size - 1)
    exact = np.maximum(0, 1 - abs(positions - np.arange(size)[:, None]))
    # The program rounds its positions to float32 or wider, and its weights to x's type.
    precision = jnp.finfo(jnp.promote_types(weights.dtype, "float32")).eps
    tolerance = float(jnp.finfo(weights.dtype).eps) + 2 * size * float(precision)
    return factor if abs(weights.astype(float) - exact).max() <= tolerance else None


class _Interpolation(NamedTuple):
    """A matmul that upsamples one axis of x."""

    x: JaxprValue
    axis: int
    factor: int
    comes_first: bool  # whether that axis is then the result's first, and not its last


def _interpolation_at(node: JaxprNode) -> _Interpolation | None:
    if node.op != "dot_general" or len({v.dtype for v in (*node.inputs, *node.outputs)}) > 1:
        return None
    contracted, batch = node.params["dimension_numbers"]
    if any(batch) or len(contracted[0]) != 1:
        return None
    for side, matrix in enumerate(node.inputs):
        if len(matrix.shape) == 2 and matrix.size and (weights := evaluated(matrix)) is not None:
            x, (axis,) = node.inputs[1 - side], contracted[1 - side]
            if factor := _bilinear_factor(np.moveaxis(weights, contracted[side][0], 0)):
                return _Interpolation(x, axis, factor, comes_first=side == 0)
    return None


def _bilinear_at(first: JaxprNode) -> ResizingSite | None:
    if (step := _interpolation_at(first)) is None:
        return None
    x = step.x
    order, factors = [*range(len(x.shape))], [1] * len(x.shape)
    node: JaxprNode | None = first
    while node and step and factors[order[step.axis]] == 1:
        factors[axis := order.pop(step.axis)] = step.factor
        order.insert(0 if step.comes_first else len(order), axis)
        # A last transpose stays, so that the next site may read either side of it.
        result, result_order = node.outputs[0], tuple(order)
        node = result.sole_user
        while node and node.op == "transpose":
            order = [order[axis] for axis in node.params["permutation"]]
            node = node.outputs[0].sole_user
        step = _interpolation_at(node) if node else None
    if (layout := ImageAxes.of([factor > 1 for factor in factors])) is None:
        return None
    site = ResizingSite(
        origin=first,
        result=result,
        nodes=nodes_from(x, result),
        kind="bilinear upsampling",
        operation=Bilinear(layout.of_pixels(factors, 1)),
        x=x,
        layout=layout,
        order=result_order,
    )
    return None if _splits_a_call(site) else site


def _site_of(copy: Copy, result: JaxprValue) -> ResizingSite | None:
    if (layout := ImageAxes.of([axis != Replication() for axis in copy.axes])) is None:
        return None
    operation = Replicate(layout.of_pixels(copy.axes, Replication()), copy.mode)
    kinds = ["nearest upsampling"] * operation.upsamples + [f"{copy.mode} padding"] * operation.pads
    assert result.producer
    site = ResizingSite(
        origin=result.producer,
        result=result,
        nodes=nodes_from(copy.source, result),
        kind=" and ".join(kinds),
        operation=operation,
        x=copy.source,
        layout=layout,
    )
    if operation.pads or site.has_gather:
        return site
    # A repeat along one axis is seldom an image's: attention repeats its keys in that way. And a
    # broadcast of one pixel is best left as it is.
    is_broadcast = 1 in layout.of_pixels(copy.source.shape, 1)
    return None if is_broadcast or any(axis.factor == 1 for axis in operation.axes) else site


def _copy_at(node: JaxprNode) -> ResizingSite | None:
    (result,) = node.outputs
    if max(result.shape) > MOST_ELEMENTS:
        return None
    sites = (_site_of(copy, result) for copy in copies_in(result))
    return next((s for s in sites if s and not s.shares_a_value() and not _splits_a_call(s)), None)


def _is_image(node: JaxprNode) -> bool:
    """Whether it makes one array that could be an image, from another that is not constant."""
    if len(node.outputs) != 1 or not node.inputs or not is_float(result := node.outputs[0]):
        return False
    has_data = any(value.size and value.constant is None for value in node.inputs)
    return has_data and result.size > 0 and len(result.shape) >= 2


def resizings_in(graph: JaxprGraph) -> Iterator[ResizingSite | NearMiss]:
    nodes, taken = [*filter(_is_image, graph.nodes)], set[JaxprNode]()
    # A site should be as long as it can be. So pools and matmuls are read from their first node,
    # and copies from their last.
    searches = [
        (pool_at, nodes, ("reduce_window_max", "reduce_window_sum")),
        (_bilinear_at, nodes, ("dot_general",)),
        (_copy_at, nodes[::-1], ("concatenate", "gather", "reshape")),
    ]
    for site_at, ordered, ops in searches:
        for node in ordered:
            if node.op in ops and node not in taken and (found := site_at(node)):
                taken |= found.nodes if isinstance(found, Site) else {node}
                yield found

    reported = set(map(_library_call, taken))
    for node in nodes:
        call = _library_call(node)
        if call and call not in reported and call.params["name"] == _RESIZE:
            reported.add(call)
            reason = "it is no nearest or bilinear upsampling of an image by whole factors"
            yield NearMiss(node, f"resize of {described(call.inputs[0])}", reason)
