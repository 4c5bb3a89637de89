"""Finds the convolutions that have a faster form: depthwise ones, and those that are matmuls."""

import dataclasses
import itertools
import math
from collections.abc import Sequence, Set
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._jax.sharding import shards_along, spec_of
from .._ops.depthwise import depthwise_conv
from .._ops.images import fits_kernels
from .._plan.geometry.windows import Slide
from .graph import Arrays, JaxprNode, JaxprValue, in_order, reachable
from .patterns import matches
from .sites import Operand, Property, Site, described, nodes_between, rearranged
from .views import Access, Axes, chain, is_float, is_view


class Convolution(NamedTuple):
    """Reads a `conv_general_dilated` in flax's layout, whatever its own dimension numbers are."""

    node: JaxprNode

    def _order(self, spec: str) -> tuple[int, ...]:
        batch, features, *spatial = getattr(self.node.params["dimension_numbers"], spec)
        return (*spatial, features, batch) if spec == "rhs_spec" else (batch, *spatial, features)

    @property
    def x_axes(self) -> tuple[int, ...]:
        """The batch, spatial and channel axes, in that order."""
        return self._order("lhs_spec")

    @property
    def y_axes(self) -> tuple[int, ...]:
        return self._order("out_spec")

    @property
    def weight_axes(self) -> tuple[int, ...]:
        """The window's axes, then those of the input and the output channels."""
        return self._order("rhs_spec")

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return tuple(self.node.inputs[1].shape[axis] for axis in self.weight_axes)

    @property
    def groups(self) -> int:
        return self.node.params["feature_group_count"]

    @property
    def slides(self) -> tuple[Slide, ...]:
        names = "window_strides", "rhs_dilation", "padding"
        axes = zip(self.weight_shape[:-2], *(self.node.params[n] for n in names), strict=True)
        return tuple(Slide(window, stride, gap, *pair) for window, stride, gap, pair in axes)

    @property
    def is_transposed(self) -> bool:
        return any(gap != 1 for gap in self.node.params["lhs_dilation"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvolutionSite(Site):
    supported = frozenset({Property.MORE_VARYING})

    convolution: Convolution
    x: JaxprValue

    @property
    def weights(self) -> JaxprValue:
        return self.convolution.node.inputs[1]

    def inputs(self) -> list[JaxprValue]:
        return [self.x, self.weights]

    def keeps_splits(self, devices: int) -> bool:
        """An Auto mesh may split the pixels, which XLA's own convolution leaves split."""
        return False

    def _title(self, kind: str) -> str:
        window = "x".join(map(str, self.convolution.weight_shape[:-2]))
        return f"{window} {kind} of {described(self.x)}"

    def _in_flax_layout(self, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        return (
            jnp.transpose(arrays[self.x], self.convolution.x_axes),
            jnp.transpose(arrays[self.weights], self.convolution.weight_axes),
        )

    def _in_own_layout(self, y: jax.Array) -> jax.Array:
        return jnp.moveaxis(y, range(y.ndim), self.convolution.y_axes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DepthwiseSite(ConvolutionSite):
    slides: tuple[Slide, ...]  # with any zeros that the program put around x beforehand
    bias: Operand | None = None
    # With a bias: how the sum's index runs along the axes of the convolution's own result.
    axes: Axes = ()

    @property
    def title(self) -> str:
        return self._title("depthwise convolution")

    @property
    def replacement(self) -> str:
        pads = self.x is not self.convolution.node.inputs[0]
        return "jaxmps.depthwise_conv" + " + padding" * pads + " + bias" * bool(self.bias)

    def inputs(self) -> list[JaxprValue]:
        return super().inputs() + ([self.bias.value] if self.bias else [])

    def properties(self) -> set[Property]:
        found, pixel_axes = super().properties(), self.convolution.x_axes[1:-1]
        if any(shards_along(self.x.type, axis) > 1 for axis in pixel_axes):
            found.add(Property.SPLIT_REDUCTION)
        if not all(map(fits_kernels, (self.x.shape[axis] for axis in pixel_axes), self.slides)):
            found.add(Property.TOO_LONG)
        return found

    def obstacle(self) -> str | None:
        if self.convolution.weight_shape[-1] != self.convolution.groups:
            return "it makes several channels from each one"
        if self.convolution.is_transposed:
            return "it is a transposed convolution"
        if len(self.slides) not in (1, 2):
            return "the kernel takes one or two spatial axes"
        return super().obstacle()

    def run(self, arrays: Arrays) -> Sequence[jax.Array]:
        x, weights = self._in_flax_layout(arrays)
        y = depthwise_conv(
            x.astype(self.result.dtype),
            weights,
            self.bias(arrays) if self.bias else None,
            strides=[slide.stride for slide in self.slides],
            padding=[(slide.before, slide.after) for slide in self.slides],
            dilation=[slide.dilation for slide in self.slides],
        )
        y = self._in_own_layout(y)
        return [rearranged(y, self.axes, Access.whole(self.result)) if self.bias else y]


def _with_padding(site: DepthwiseSite) -> DepthwiseSite:
    """Fuses a `pad` with zeros, as in a causal convolution or after Keras's ZeroPadding2D."""
    # Under vmap, reshapes that change nothing come between the two.
    whole = Access.whole(site.x)
    padded = chain(whole, exact=True)[-1]
    node, is_same = padded.value.made_by("pad"), padded.value.type == site.x.type
    if node is None or node.inputs[1].constant != 0 or not is_same or padded.digits != whole.digits:
        return site
    batch, *pixels, channels = (node.params["padding_config"][i] for i in site.convolution.x_axes)
    # Padding that crops cannot be added to padding that follows it.
    if any((*batch, *channels)) or any(min(low, high) < 0 or gaps for low, high, gaps in pixels):
        return site
    slides = tuple(
        slide._replace(before=slide.before + low, after=slide.after + high)
        for slide, (low, high, _) in zip(site.slides, pixels, strict=True)
    )
    nodes = site.nodes | nodes_between(site.x, [(padded,)]) | {node}
    return dataclasses.replace(site, x=node.inputs[0], slides=slides, nodes=nodes)


def _biased(y: jax.Array, bias: jax.Array) -> jax.Array:
    return y + bias


def _with_bias(site: DepthwiseSite) -> DepthwiseSite:
    """Fuses the addition of one number for each channel, if the sum keeps the result's type."""
    y = site.result
    following = reachable(y.users, lambda node: node.users if is_view(node) else ())
    for node in in_order(node for node in following if node.op == "add"):
        (total,) = node.outputs
        if (total.size, total.dtype) != (y.size, y.dtype):
            continue
        for match in matches(_biased, Access.whole(total), {y}):
            views, biases = (match.all(name)[0].chain for name in ("y", "bias"))
            is_plain_view = views[-1].value is y and all(v.value.dtype == y.dtype for v in views)
            if not is_plain_view or (axes := views[-1].axes) is None:
                continue
            bias = Operand.best_of(biases, (axes[site.convolution.y_axes[-1]],))
            if bias and bias.is_whole and Operand.of(Access.whole(total), axes):
                nodes = site.nodes | nodes_between(total, [views[-1:], biases])
                return dataclasses.replace(site, result=total, nodes=nodes, bias=bias, axes=axes)
    return site


def with_neighbours_fused(site: DepthwiseSite, taken: Set[JaxprNode]) -> DepthwiseSite:
    """Fuses the padding before it and the bias after it, unless they are in `taken`."""
    for fuse in (_with_padding, _with_bias):
        larger = site if site.obstacle() else fuse(site)
        site = larger if taken.isdisjoint(larger.nodes) and not larger.obstacle() else site
    return site


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatmulSite(ConvolutionSite):
    """A convolution whose windows do not overlap: a 1x1 window, or the patches of an embedding."""

    replacement = "a matmul"

    @property
    def title(self) -> str:
        return self._title("convolution")

    def properties(self) -> set[Property]:
        found, batch = super().properties(), self.convolution.x_axes[0]
        # JAX can infer the sharding of the flattened pixels only if no other axis is split.
        others = (names for axis, names in enumerate(spec_of(self.x.type)) if axis != batch)
        if any(others) or any(spec_of(self.weights.type)):
            found.add(Property.SPLIT_REDUCTION)
        return found

    def run(self, arrays: Arrays) -> Sequence[jax.Array]:
        x, weights = self._in_flax_layout(arrays)
        slides, params = self.convolution.slides, self.convolution.node.params
        batch, *sizes, _ = (self.result.shape[axis] for axis in self.convolution.y_axes)
        axes = [*zip(sizes, slides, strict=True)]
        ends = [(size - 1) * slide.stride + slide.window for size, slide in axes]
        steps = [slide.stride // slide.window for slide in slides]
        x = lax.slice(x, [0] * x.ndim, (batch, *ends, x.shape[-1]), (1, *steps, 1))
        pairs = itertools.chain(*((size, slide.window) for size, slide in axes))
        last = 2 * len(slides) + 1
        order = (0, *range(1, last, 2), *range(2, last, 2), last)
        patches = x.reshape(batch, *pairs, x.shape[-1]).transpose(order)
        # With the pixels on several axes, XLA would transpose them in the backward pass.
        y = jnp.matmul(
            patches.reshape(batch * math.prod(sizes), -1),
            weights.reshape(-1, weights.shape[-1]),
            precision=params["precision"],
            preferred_element_type=self.result.dtype,
        )
        return [self._in_own_layout(y.reshape(batch, *sizes, -1))]


def _has_separate_windows(slide: Slide) -> bool:
    is_dense = slide.window == slide.stride and slide.dilation == 1
    return (slide.window == 1 or is_dense) and slide.before == slide.after == 0


def convolution_at(node: JaxprNode) -> DepthwiseSite | MatmulSite | None:
    if node.op != "conv_general_dilated" or node.params["batch_group_count"] != 1:
        return None
    if not all(is_float(value) and value.size for value in (*node.inputs, *node.outputs)):
        return None
    found, (x, _), (result,) = Convolution(node), node.inputs, node.outputs
    nodes = frozenset({node})
    if found.groups > 1 and found.weight_shape[-2] == 1:
        return DepthwiseSite(
            origin=node, result=result, nodes=nodes, convolution=found, x=x, slides=found.slides
        )
    if (
        found.groups == 1
        and not found.is_transposed
        and all(map(_has_separate_windows, found.slides))
    ):
        return MatmulSite(origin=node, result=result, nodes=nodes, convolution=found, x=x)
    return None
