"""Finds pooling, upsampling and padding."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._checks import Checker
from .._jax.sharding import shards_along
from .._ops.image_operation import Resizing
from .._ops.images import LONGEST_RESULT, fits_kernels
from .._ops.pooling import MOST_TAPS, AveragePool, MaxPool
from .._ops.resample import Bilinear, Replicate, Replication
from .._plan.geometry.windows import Slide, taps_of
from .constants import evaluated
from .copies import Copy, copies_in
from .graph import Arrays, JaxprGraph, JaxprNode, JaxprValue
from .replay import bind
from .sites import Property, Site, described, nodes_between
from .views import Access, chain, is_cast, is_float

_Size = TypeVar("_Size")
# The jitted functions behind `jax.image.resize` and `jnp.pad`.
_RESIZE, _PAD = "_resize", "_pad"
_REARRANGEMENTS = ("reshape", "squeeze", "transpose")


class ImageAxes(NamedTuple):
    """Which axes of an array are its pixels and its channels. All others are the batch."""

    pixel_axes: tuple[int, ...]  # one or two
    channel_axis: int

    @classmethod
    def of(cls, changes: Sequence[bool]) -> "ImageAxes | None":
        """`changes` says of each axis whether an operation acts along it."""
        first, end = changes.index(True), len(changes) - (not changes[-1])
        channel_axis = first - 1 if changes[-1] else end
        fits = end - first <= 2 and channel_axis >= 0
        return cls(tuple(range(first, end)), channel_axis) if fits else None

    @property
    def is_channels_first(self) -> bool:
        return self.channel_axis < self.pixel_axes[0]

    def of_pixels(self, sizes: Sequence[_Size], neutral: _Size) -> tuple[_Size, ...]:
        """Picks the entries for the rows and the columns. A sequence is an image of one row."""
        return (neutral, *(sizes[axis] for axis in self.pixel_axes))[-2:]


class NearMiss(NamedTuple):
    origin: JaxprNode
    title: str
    reason: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResizingSite(Site):
    supported = frozenset({Property.MORE_VARYING, Property.FLOAT64})

    kind: str  # for `explain`
    operation: Resizing
    x: JaxprValue
    layout: ImageAxes
    views: tuple[JaxprNode, ...] = ()  # that come after the operation
    order: tuple[int, ...] | None = None  # of x's axes in the result, if they are transposed

    @property
    def title(self) -> str:
        return f"{self.kind} of {described(self.x)}"

    @property
    def replacement(self) -> str:
        operation = self.operation
        if isinstance(operation, Replicate) and operation.upsamples and operation.pads:
            return "jaxmps.upsample + padding"
        return "jaxmps." + operation.name.split()[-1]

    @property
    def has_gather(self) -> bool:
        return any(node.op == "gather" for node in self.nodes)

    def inputs(self) -> list[JaxprValue]:
        return [self.x]

    def keeps_splits(self, devices: int) -> bool:
        """An Auto mesh may split the pixels, which XLA's own operations leave split."""
        return False

    def properties(self) -> set[Property]:
        found = super().properties()
        if any(shards_along(self.x.type, axis) > 1 for axis in self.layout.pixel_axes):
            found.add(Property.SPLIT_REDUCTION)
        if max(*self.x.shape, *self.result.shape) > LONGEST_RESULT:
            found.add(Property.TOO_LONG)
        # A resize computes its weights in float64 if it may, and that does no harm.
        if self.result.dtype == "float64" != self.x.dtype:
            found.add(Property.UNKNOWN_OPTION)
        return found

    def run(self, arrays: Arrays) -> Sequence[jax.Array]:
        new_axes = [-3] * (2 - len(self.layout.pixel_axes))
        x = jnp.expand_dims(jnp.moveaxis(arrays[self.x], self.layout.channel_axis, -1), new_axes)
        y = self.operation(x, Checker("accelerate").backend(None))
        y = jnp.moveaxis(y.squeeze(new_axes), -1, self.layout.channel_axis)
        for node in self.views:
            (y,) = bind(node, [y])
        return [y.transpose(self.order) if self.order else y]


def _nodes_from(x: JaxprValue, result: JaxprValue) -> frozenset[JaxprNode]:
    return nodes_between(result, [(Access.whole(x),)])


def _slides(window: JaxprNode) -> list[Slide]:
    """One for each axis of a `reduce_window`."""
    names = "window_dimensions", "window_strides", "window_dilation", "padding"
    axes = zip(*(window.params[name] for name in names), strict=True)
    return [Slide(size, stride, gap, *pair) for size, stride, gap, pair in axes]


def _counted_axes(sums: Access) -> list[tuple[object, ...]] | None:
    """Describes the axes on which it depends how many taps of each window are in the image."""
    window = sums.value.made_by("reduce_window_sum")
    if window is None or sums.axes is None or max(window.params["base_dilation"], default=1) > 1:
        return None
    axes = zip(sums.axes, _slides(window), window.inputs[0].shape, strict=True)
    return sorted(axis for axis in axes if axis[1]._replace(stride=1) != Slide())


def _counts_inside(divide: JaxprNode) -> bool:
    """Whether the divisor is the same window's sum over an image of ones."""
    whole = Access.whole(divide.outputs[0])
    sums, counts = (whole.of_operand(value) for value in divide.inputs)
    if sums is None or counts is None:
        return False
    sums, counts = chain(sums)[-1], chain(counts)[-1]
    window, axes = counts.value.producer, _counted_axes(counts)
    return bool(window and axes and axes == _counted_axes(sums) and window.inputs[0].constant == 1)


def _why_not_a_pool(window: JaxprNode, layout: ImageAxes | None) -> str | None:
    slides = tuple(_slides(window))
    if max(*window.params["base_dilation"], *window.params["window_dilation"]) > 1:
        return "it is dilated"
    if any(min(slide.before, slide.after) < 0 for slide in slides):
        return "its padding is negative"
    if taps_of(slides) > MOST_TAPS or not all(map(fits_kernels, window.inputs[0].shape, slides)):
        return Property.TOO_LONG.value
    return None if layout else "the kernel takes one or two spatial axes next to the channels"


def _pool_at(window: JaxprNode) -> ResizingSite | NearMiss | None:
    (x,), (result,), slides = window.inputs, window.outputs, _slides(window)
    if not any(changes := [slide != Slide() for slide in slides]):
        return None
    layout, is_maximum = ImageAxes.of(changes), window.op == "reduce_window_max"
    views, counts_padding = [], True
    if not is_maximum:
        while (user := result.sole_user) and (user.op in _REARRANGEMENTS or is_cast(user)):
            views.append(user)
            (result,) = user.outputs
        # A sum alone is more often a part of something else, such as a local response norm.
        if not user or user.op != "div" or user.outputs[0].shape != result.shape:
            return None
        counts_padding = user.inputs[1].constant == taps_of(tuple(slides))
        if user.inputs[0] is not result or not (counts_padding or _counts_inside(user)):
            return None
        (result,) = user.outputs
    sizes = (slide.window for slide, changed in zip(slides, changes, strict=True) if changed)
    kind = f"{'x'.join(map(str, sizes))} {'max' if is_maximum else 'average'} pool"
    if reason := _why_not_a_pool(window, layout):
        return NearMiss(window, f"{kind} of {described(x)}", reason)
    assert layout
    own = layout.of_pixels(slides, Slide())
    return ResizingSite(
        origin=window,
        result=result,
        nodes=_nodes_from(x, result),
        kind=kind,
        operation=MaxPool(own) if is_maximum else AveragePool(own, counts_padding),
        x=x,
        layout=layout,
        views=tuple(views),
    )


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
    x, node = step.x, first
    order, factors = [*range(len(x.shape))], [1] * len(x.shape)
    while True:
        if node.op == "transpose":
            order = [order[axis] for axis in node.params["permutation"]]
        elif (step := _interpolation_at(node)) and factors[order[step.axis]] == 1:
            factors[axis := order.pop(step.axis)] = step.factor
            order.insert(0 if step.comes_first else len(order), axis)
            # A last transpose stays, so that the next site may read either side of it.
            result, result_order = node.outputs[0], tuple(order)
        else:
            break
        if (user := node.outputs[0].sole_user) is None:
            break
        node = user
    if (layout := ImageAxes.of([factor > 1 for factor in factors])) is None:
        return None
    return ResizingSite(
        origin=first,
        result=result,
        nodes=_nodes_from(x, result),
        kind="bilinear upsampling",
        operation=Bilinear(layout.of_pixels(factors, 1)),
        x=x,
        layout=layout,
        order=result_order,
    )


def _site_of(copy: Copy, result: JaxprValue) -> ResizingSite | None:
    if (layout := ImageAxes.of([axis != Replication() for axis in copy.axes])) is None:
        return None
    operation = Replicate(layout.of_pixels(copy.axes, Replication()), copy.mode)
    nodes = _nodes_from(copy.source, result)
    if not operation.pads and not any(node.op == "gather" for node in nodes):
        # A repeat along one axis is seldom an image's: attention repeats its keys in that way. And
        # a broadcast of one pixel is best left as it is.
        sizes = layout.of_pixels(copy.source.shape, 1)
        if 1 in sizes or any(axis.factor == 1 for axis in operation.axes):
            return None
    kinds = ["nearest upsampling"] * operation.upsamples + [f"{copy.mode} padding"] * operation.pads
    assert result.producer
    return ResizingSite(
        origin=result.producer,
        result=result,
        nodes=nodes,
        kind=" and ".join(kinds),
        operation=operation,
        x=copy.source,
        layout=layout,
    )


def _copy_at(node: JaxprNode) -> ResizingSite | None:
    (result,) = node.outputs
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
    # Copies are found from their last step, and the others from their first.
    copies = [node for node in nodes if node.op in ("concatenate", "gather", "reshape")]
    for node in (*(n for n in nodes if n.op.startswith(("reduce_window_", "dot_"))), *copies[::-1]):
        found: ResizingSite | NearMiss | None = None
        if node in taken:
            continue
        if node.op in ("reduce_window_max", "reduce_window_sum"):
            found = _pool_at(node)
        elif node.op == "dot_general":
            found = _bilinear_at(node)
            found = None if found and _splits_a_call(found) else found
        elif node in copies:
            found = _copy_at(node)
        if found:
            taken |= found.nodes if isinstance(found, Site) else {node}
            yield found

    reported = set(map(_library_call, taken))
    for node in nodes:
        call = _library_call(node)
        if call and call not in reported and call.params["name"] == _RESIZE:
            reported.add(call)
            reason = "it is no nearest or bilinear upsampling of an image by whole factors"
            yield NearMiss(node, f"resize of {described(call.inputs[0])}", reason)
