"""Upsampling and padding. The kernels are replicate.metal and bilinear.metal, in image/."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._checks import Checker, compute_dtype
from .._msl.params import Fields
from .._plan.builder import dtype_option
from .._plan.device import ceil_div, header_constant
from .._plan.geometry.resizing import strip_cover
from .image_operation import Arrays, ImageCall, ImageInputs, Resizing, Shape
from .images import ImageArguments, Sizes

PAD_MODES = ("reflect", "symmetric", "edge")
_MOST_TAPS = int(header_constant("MOST_BILINEAR_TAPS"))


class _Strips(NamedTuple):
    """One launch of a kernel that includes strips.h."""

    kernel: str  # without "_forward" or "_backward"
    pixels: Shape  # the rows and columns that its strips cover
    loads: int | None  # see `strip_cover`
    options: Fields
    params: Fields

    def run(self, call: ImageCall, shape: Shape, output_shape: Shape) -> Arrays:
        ((name, source),) = call.given.items()
        direction, result = ("forward", "y") if name == "x" else ("backward", "dx")
        result_shape = output_shape if name == "x" else shape
        results = {result: call.output(result, result_shape, source.dtype)}
        covered = (shape[0], *self.pixels, shape[-1])
        cover = strip_cover(call.setting, covered, source.dtype.itemsize, self.loads)
        options = dict(self.options, strip_rows=cover.block.pixels, dtype=dtype_option(source))
        call.launch(
            f"{self.kernel}_{direction}",
            cover.grid(call.setting, math.prod(output_shape)),
            dict(self.params, options=options, cover=cover.params),
            call.given | results,
        )
        return call.run(results)


class Replication(NamedTuple):
    """Along one axis, each pixel is repeated `factor` times, and the result is then padded."""

    factor: int = 1
    before: int = 0
    after: int = 0

    def output_size(self, size: int) -> int:
        return size * self.factor + self.before + self.after

    def options(self, size: int, mode: str) -> Fields:
        """The kernel's `Replication`."""
        length = size * self.factor - (mode == "reflect")
        # A single pixel is its own reflection.
        if mode == "edge" or length == 0:
            mode, length = "edge", self.output_size(size)
        first, last = -ceil_div(self.before, length), ceil_div(self.after, length)
        return dict(factor=self.factor, mode=mode, first_tile=first, last_tile=last)


@dataclasses.dataclass(frozen=True)
class Replicate(Resizing):
    """Nearest upsampling and then padding. Only `accelerate` asks for both at once."""

    axes: tuple[Replication, ...]
    mode: str = "edge"

    @property
    def upsamples(self) -> bool:
        return any(axis.factor > 1 for axis in self.axes)

    @property
    def pads(self) -> bool:
        return any(axis.before or axis.after for axis in self.axes)

    @property
    def name(self) -> str:
        return "pad" if self.pads else "nearest upsample"

    def output_pixels(self, rows: int, columns: int) -> Shape:
        return tuple(map(Replication.output_size, self.axes, (rows, columns)))

    def reference(self, inputs: ImageInputs) -> tuple[jax.Array, None]:
        # The wider type is for the sums of the backward pass.
        y = inputs.x.astype(compute_dtype(inputs.x))
        if self.upsamples:
            y = y.repeat(self.axes[0].factor, -3).repeat(self.axes[1].factor, -2)
        if self.pads:
            padding = [*[(0, 0)] * (y.ndim - 3), *(axis[1:] for axis in self.axes), (0, 0)]
            y = jnp.pad(y, padding, self.mode if y.size else "constant")
        return y.astype(inputs.x.dtype), None

    def launch(self, call: ImageCall, shape: Shape, save: bool) -> Arrays:
        options, params = {}, {}
        for name, axis, size in zip(("rows", "columns"), self.axes, shape[1:3], strict=True):
            options[name] = axis.options(size, self.mode)
            params[name] = dict(size=size, before=axis.before, padded_size=axis.output_size(size))
        output_shape, copies = self.output_shape(shape), math.prod(a.factor for a in self.axes)
        pixels, loads = (output_shape[1:3], 1) if "x" in call.given else (shape[1:3], copies)
        return _Strips("replicate", pixels, loads, options, params).run(call, shape, output_shape)


class Scale(NamedTuple):
    """Along one axis, pixel i of y lies at `(i * step + offset) / unit` in x."""

    size: int
    upsampled_size: int
    step: int
    offset: int
    unit: int

    @classmethod
    def of(cls, size: int, factor: int, align_corners: bool) -> "Scale":
        if align_corners and size != 1:
            return cls(size, size * factor, size - 1, 0, size * factor - 1)
        return cls(size, size * factor, 2, 1 - factor, 2 * factor)

    def interpolate(self, x: jax.Array, axis: int) -> jax.Array:
        """Upsamples one axis in plain JAX."""
        if (factor := self.upsampled_size // self.size) == 1:
            return x
        # Each pixel of x has `factor` pixels of y, its phases. They lie within one pixel of it, so
        # each is a blend of it and one neighbour. These distances are exact in 32 bits.
        pixels, phases = (jnp.arange(n, dtype=np.int32) for n in (self.size, factor))
        drift = pixels[:, None] * (factor * self.step - self.unit)
        distances = (drift + phases[None] * self.step + self.offset).astype(x.dtype) / self.unit
        distances = jnp.expand_dims(distances, [*range(axis), *range(axis + 2, x.ndim + 1)])
        padded = jnp.pad(x, [(int(i == axis),) * 2 for i in range(x.ndim)], "edge")
        before, own, after = (
            jnp.expand_dims(jax.lax.slice_in_dim(padded, i, i + self.size, axis=axis), axis + 1)
            for i in range(3)
        )
        other = jnp.where(distances < 0, before, jnp.where(distances > 0, after, 0))
        y = (1 - abs(distances)) * own + abs(distances) * other
        return jax.lax.collapse(y, axis, axis + 2)


@dataclasses.dataclass(frozen=True)
class Bilinear(Resizing):
    factors: Shape
    align_corners: bool = False

    name = "bilinear upsample"
    FLOPS = (4, 4)

    def output_pixels(self, rows: int, columns: int) -> Shape:
        return rows * self.factors[0], columns * self.factors[1]

    def _scales(self, shape: Shape) -> list[Scale]:
        axes = zip(shape[-3:-1], self.factors, strict=True)
        return [Scale.of(size, factor, self.align_corners) for size, factor in axes]

    def reference(self, inputs: ImageInputs) -> tuple[jax.Array, None]:
        x = inputs.x
        if not x.size:
            return x.reshape(self.output_shape(x.shape)), None
        rows, columns = self._scales(x.shape)
        y = columns.interpolate(x.astype(compute_dtype(x)), x.ndim - 2)
        return rows.interpolate(y, x.ndim - 3).astype(x.dtype), None

    def launch(self, call: ImageCall, shape: Shape, save: bool) -> Arrays:
        rows, columns = self._scales(shape)
        # A column of dx has a gap on either side.
        taps = min(ceil_div(2 * columns.unit, columns.step), columns.upsampled_size)
        options = dict(taps=taps if taps <= _MOST_TAPS else 0)
        params = dict(rows=rows._asdict(), columns=columns._asdict())
        # The strips of the forward pass run along the gaps between the rows.
        gaps = rows.size + 1, columns.upsampled_size
        pixels, loads = (gaps, 1) if "x" in call.given else (shape[1:3], None)
        strips = _Strips("bilinear", pixels, loads, options, params)
        return strips.run(call, shape, self.output_shape(shape))


def upsample(
    x: ArrayLike,
    factors: Sizes,
    *,
    method: str = "nearest",
    align_corners: bool = False,
    channel_axis: int = -1,
    backend: str | None = None,
) -> jax.Array:
    """Enlarges images by whole factors, as `jax.image.resize` does.

    A NaN or an infinity reaches only the pixels that are made from it. A bilinear
    `jax.image.resize` would spread it over the whole channel.

    Args:
        x: A batch with one or two spatial axes.
        factors: One whole number, or one for each spatial axis.
        method: `"nearest"` or `"bilinear"`.
        align_corners: For `"bilinear"`: whether the centres of the corner pixels stay in place, as
            with the option of that name in MPS and PyTorch. Otherwise the edges of the image do.
        channel_axis: -1 or 1. Channels first cost a transpose of x and of the result.
        backend: One of `jaxmps.backends()`. By default it is chosen for the device.
    """
    check = Checker("upsample")
    images = ImageArguments.of(check, x, channel_axis)
    sizes = images.sizes("factors", factors)
    for size, factor in zip(images.spatial_shape, sizes, strict=True):
        images.check_result_length("factors", factors, size * factor)
    sizes = (1, *sizes)[-2:]
    operation: Resizing = Bilinear(sizes, bool(align_corners))
    if check.choice("method", method, ("nearest", "bilinear")) == "nearest":
        if align_corners:
            raise check.value_error("align_corners needs method='bilinear'; got 'nearest'")
        operation = Replicate(tuple(map(Replication, sizes)))
    return images.like_x(operation(images.channels_last(), check.backend(backend)))


def pad(
    x: ArrayLike,
    padding: int | Sequence[Sequence[int]],
    *,
    mode: str = "reflect",
    channel_axis: int = -1,
    backend: str | None = None,
) -> jax.Array:
    """Pads images with copies of their own pixels, as `jnp.pad` does.

    Args:
        x: A batch with one or two spatial axes.
        padding: A (before, after) pair for each spatial axis, or one number for every side. It may
            be wider than the image.
        mode: `"reflect"` mirrors the image without its edge, `"symmetric"` mirrors it with its
            edge, and `"edge"` repeats the edge. For a constant, use `jnp.pad`, which XLA fuses.
        channel_axis: -1 or 1. Channels first cost a transpose of x and of the result.
        backend: One of `jaxmps.backends()`. By default it is chosen for the device.
    """
    check = Checker("pad")
    images = ImageArguments.of(check, x, channel_axis)
    mode, shape = check.choice("mode", mode, PAD_MODES), images.spatial_shape
    given = [(padding, padding)] * len(shape) if isinstance(padding, int | np.integer) else padding
    pairs = images.pairs(given, "one integer")
    images.check_not_negative(padding, pairs)
    for size, pair in zip(shape, pairs, strict=True):
        if size == 0 and any(pair):
            raise check.value_error(
                f"padding needs a pixel to copy; got {padding!r} for x of shape {images.x.shape}"
            )
        images.check_result_length("padding", padding, size + sum(pair))
    axes = (Replication(), *(Replication(1, *pair) for pair in pairs))[-2:]
    return images.like_x(Replicate(axes, mode)(images.channels_last(), check.backend(backend)))
