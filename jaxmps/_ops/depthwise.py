"""Depthwise convolution. The kernels are in native/kernels/image/depthwise.metal."""

import dataclasses
import math
from collections.abc import Mapping, Set
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from .._backends.backend import REFERENCE
from .._checks import Checker, compute_dtype
from .._jax.arrays import present
from .._jax.derivatives import apply
from .._jax.operation import Gradients, Operation, Target
from .._jax.partition import Partition, Split
from .._jax.sharding import spec_of
from .._msl.params import Fields
from .._plan.builder import dtype_option, launch_sums
from .._plan.geometry import depthwise as geometry
from .._plan.geometry.depthwise import Task
from .._plan.geometry.windows import Cover, Images, Slide, taps_of
from .._plan.plan import Buffer
from .image_operation import Arrays, ImageCall, has_whole_images, in_pieces
from .images import ImageArguments, Padding, Sizes


class DepthwiseInputs(NamedTuple):
    """Each has the same number of leading axes, which have size 1 in the weights and the bias."""

    x: jax.Array  # (..., rows, columns, channels)
    weights: jax.Array  # (..., rows, columns, channels)
    bias: jax.Array | None  # (..., 1, 1, channels)


class _DepthwiseCall(ImageCall):
    """One custom call. The arrays have the kernels' names, and one leading axis."""

    def __init__(self, target: Target, slides: tuple[Slide, ...], arrays: Arrays) -> None:
        super().__init__(target, arrays)
        self.x = self.given["x"]
        self.images = Images(self.x.shape, slides, "dy" in arrays, self.x.dtype.itemsize)
        self.taps = taps_of(slides)
        self.holds_window = geometry.holds_window(self.setting, slides)

    def _cover(self, task: Task) -> Cover:
        return geometry.cover_for(self.setting, self.images, task)

    def _launch(self, kernel: str, task: Task, buffers: Mapping[str, Buffer]) -> None:
        cover = self._cover(task)
        options: Fields = dict(
            **task._asdict(),
            shape=cover.shape,
            dtype=dtype_option(self.x),
            weights_dtype=dtype_option(self.given["weights"]),
            holds_window=self.holds_window,
            fetches_whole_patch=geometry.fetches_whole_patch(
                self.setting, self.images, task, cover.block
            ),
        )
        # About four products take as long as moving an element.
        grid = cover.grid(self.setting, self.x.size * max(1, self.taps // 4))
        exchanges = self.holds_window and "partials" in buffers
        memory = geometry.EXCHANGED_REALS * grid.threads * exchanges
        self.launch(kernel, grid, dict(options=options, cover=cover.params), buffers, memory)

    def forward(self) -> Arrays:
        y = dict(y=self.output("y", self.images.output_shape, self.x.dtype))
        task = Task(convolves=True, has_bias="bias" in self.given)
        self._launch("depthwise_forward", task, self.given | y)
        return self.run(y)

    def _launch_backward(self, task: Task) -> dict[str, Buffer]:
        buffers, results = dict(dy=self.given["dy"]), {}
        if task.convolves:
            buffers["weights"] = self.given["weights"]
            buffers["dx"] = results["x"] = self.output("dx", self.x.shape, self.x.dtype)
        if task.correlates:
            buffers["x"] = self.x
        cover, rows = self._cover(task), self.taps * task.correlates + task.has_bias
        if not rows:
            self._launch("depthwise_backward", task, buffers)
            return results
        sets = cover.slices * (1 if self.holds_window else cover.down)
        sums = self.output("sums", (1, rows, 1, self.x.shape[-1]))
        partials = self.scratch("partials", (1, sets, sums.size, 1)) if sets > 1 else sums
        self._launch("depthwise_backward", task, buffers | dict(partials=partials))
        if sets > 1:
            launch_sums(self, [(partials, sums)], reads_whole_sectors=True)
        return results | dict(sums=sums)

    def backward(self, wanted: Set[str]) -> Arrays:
        """Returns dx as "x". "sums" has a row for each tap and one for the bias, if wanted."""
        results: dict[str, Buffer] = {}
        whole = Task("x" in wanted, "weights" in wanted, "bias" in wanted)
        for task in geometry.launches(self.setting, self.images.slides, whole):
            results |= self._launch_backward(task)
        return self.run(results)


def _safe_padding(slide: Slide) -> tuple[int, int]:
    """The part of the padding that XLA's convolution can be given.

    It takes no symbolic sizes. On a CPU it reads stray memory if it must crop an operand, as it
    must in one pass or the other if padding is negative or as wide as the window.
    """
    pair = slide.before, slide.after
    before, after = (min(max(n, 0), slide.reach - 1) if isinstance(n, int) else 0 for n in pair)
    return before, after


@dataclasses.dataclass(frozen=True)
class DepthwiseConv(Operation[DepthwiseInputs, jax.Array, None]):
    slides: tuple[Slide, ...]

    name = "depthwise_conv"
    FLOPS = (18, 36)

    def is_linear_in(self, names: Set[str]) -> bool:
        return not {"x", "weights"} <= names

    def fold_vmap_axis(self, item: DepthwiseInputs, unmapped: Set[str]) -> Self | None:
        """Examples that share their weights are one batch, and share those gradients."""
        return self if unmapped == present(item._asdict()).keys() - {"x"} else None

    def partition(self, inputs: DepthwiseInputs) -> Partition:
        *batch, rows, columns, channels = spec_of(inputs.x)
        images, shared = Split(*batch, rows, columns, channels), [()] * (len(batch) + 2)
        parameters = Split(*shared, channels)
        splits = DepthwiseInputs._make([images, parameters, parameters])
        return Partition(splits, images, images, kernels_fit=has_whole_images(inputs.x))

    def reference(self, inputs: DepthwiseInputs) -> tuple[jax.Array, None]:
        x, weights, bias = inputs
        real = compute_dtype(*inputs)
        window, strides, dilation, *_ = zip(*self.slides, strict=True)
        channels = x.shape[-1]
        images = x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]).astype(real)
        own = [_safe_padding(slide) for slide in self.slides]
        rest = [(s.before - a, s.after - b, 0) for s, (a, b) in zip(self.slides, own, strict=True)]
        y = lax.conv_general_dilated(
            lax.pad(images, jnp.zeros((), real), [(0, 0, 0), *rest, (0, 0, 0)]),
            weights.reshape(*window, min(1, channels), channels).astype(real),
            strides,
            own,
            rhs_dilation=dilation,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=max(1, channels),
            precision="highest",
        )
        y = y.reshape(*x.shape[:-3], *y.shape[1:])
        return (y if bias is None else y + bias.astype(real)).astype(x.dtype), None

    def _arrays(self, inputs: DepthwiseInputs) -> Arrays:
        """The kernels take the weights and the bias in one type."""
        parameters = present(dict(weights=inputs.weights, bias=inputs.bias))
        dtypes = {array.dtype for array in parameters.values()}
        dtype = dtypes.pop() if len(dtypes) == 1 else compute_dtype(*inputs)
        return dict(x=inputs.x) | {name: array.astype(dtype) for name, array in parameters.items()}

    def forward(
        self, target: Target, inputs: DepthwiseInputs, save: bool
    ) -> tuple[jax.Array, None]:
        def run(target: Target, arrays: Arrays) -> Arrays:
            return _DepthwiseCall(target, self.slides, arrays).forward()

        y = in_pieces(target, run, self._arrays(inputs))["y"]
        return y.reshape(Images(inputs.x.shape, self.slides).output_shape), None

    def backward(
        self,
        target: Target,
        inputs: DepthwiseInputs,
        saved: None,
        cotangents: jax.Array,
        wanted: Set[str],
    ) -> Gradients:
        def run(target: Target, arrays: Arrays) -> Arrays:
            return _DepthwiseCall(target, self.slides, arrays).backward(wanted)

        found = in_pieces(target, run, self._arrays(inputs) | dict(dy=cotangents))
        if "weights" in wanted:
            found["weights"] = found["sums"][:, : math.prod(inputs.weights.shape[:-1])]
        if "bias" in wanted:
            found["bias"] = found["sums"][:, -1]
        return {name: found[name].reshape(getattr(inputs, name).shape) for name in wanted}


def depthwise_conv(
    x: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    channel_axis: int = -1,
    backend: str | None = None,
) -> jax.Array:
    """Convolves each channel with a window of its own, and returns the result in x's type.

    This is `lax.conv_general_dilated` with as many groups as channels, plus a bias.

    Args:
        x: A batch with one or two spatial axes.
        weights: `(*window, 1, channels)`, as flax holds them. They may be wider than x.
        bias: One number for each channel.
        strides: One number, or one for each spatial axis.
        padding: `"SAME"`, `"SAME_LOWER"`, `"VALID"`, or a (before, after) pair for each spatial
            axis, as in `lax`. A causal convolution has `[(window - 1, 0)]`.
        dilation: The distance between the window's taps: one number, or one for each spatial axis.
        channel_axis: -1 or 1. Channels first cost a transpose of x and of the result.
        backend: One of `jaxmps.backends()`. By default it is chosen for the device.
    """
    check = Checker("depthwise_conv")
    images = ImageArguments.of(check, x, channel_axis)
    weights, channels = check.floating("weights", weights), images.channels
    window = weights.shape[:-2]
    if weights.ndim != images.x.ndim or weights.shape[-2:] != (1, channels) or 0 in window:
        axes = "window" if images.x.ndim == 3 else "window rows, window columns"
        raise check.value_error(
            f"weights must have shape ({axes}, 1, {channels}) for x of shape {images.x.shape}; "
            f"got {weights.shape}"
        )
    if bias is not None:
        bias = check.floating("bias", bias)
        if bias.shape != (channels,):
            raise check.value_error(f"bias must have shape ({channels},); got {bias.shape}")
        bias = jnp.expand_dims(bias, (0, 1, 2))
    slides, request = images.slides(window, strides, padding, dilation), check.backend(backend)
    weights = jnp.expand_dims(weights.squeeze(-2), range(5 - weights.ndim))
    inputs = DepthwiseInputs(images.channels_last(), weights, bias)
    # With an empty result there is nothing to launch.
    is_empty = 0 in Images(inputs.x.shape, slides).output_shape
    return images.like_x(apply(DepthwiseConv(slides), inputs, REFERENCE if is_empty else request))
