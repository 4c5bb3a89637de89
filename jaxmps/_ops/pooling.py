"""Max and average pooling. The kernels are in native/kernels/image/pool.metal."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Set
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from .._backends.choice import Request
from .._checks import Checker, compute_dtype
from .._jax.arrays import required, total
from .._msl.params import Fields
from .._plan.builder import dtype_option
from .._plan.geometry.resizing import pool_cover
from .._plan.geometry.windows import Images, Slide, taps_of
from .image_operation import Arrays, ImageCall, ImageInputs, Resizing, Shape
from .images import ImageArguments, Padding, Sizes

# The kernels count taps in float32.
MOST_TAPS = 2**24
# Up to this many taps, plain JAX takes a slice for each, which XLA fuses.
_MOST_SLICES = 25


@dataclasses.dataclass(frozen=True)
class Pool(Resizing):
    slides: tuple[Slide, ...]

    @property
    def overlaps(self) -> bool:
        return any(slide.window > slide.stride for slide in self.slides)

    def is_global(self, pixels: Shape) -> bool:
        """Whether its one window is exactly an image of that many rows and columns."""
        axes = zip(self.slides, pixels, strict=True)
        return all(slide == Slide(size, slide.stride) for slide, size in axes)

    def output_pixels(self, rows: int, columns: int) -> Shape:
        return tuple(map(Slide.output_size, self.slides, (rows, columns)))

    def _window(self, rank: int) -> tuple[Shape, Shape, list[tuple[int, int]]]:
        """The window, strides and padding for `lax.reduce_window`."""
        slides = (*[Slide()] * (rank - 3), *self.slides, Slide())
        window, strides, *_ = zip(*slides, strict=True)
        return window, strides, [(slide.before, slide.after) for slide in slides]

    def _launch(
        self, call: ImageCall, shape: Shape, pooling: str, winners: np.dtype | None = None
    ) -> Arrays:
        """`winners` is their dtype, if they are saved or read."""
        is_backward = "dy" in call.given
        source = call.given["dy" if is_backward else "x"]
        # With one window along an axis, a longer stride changes nothing and spares the backward
        # pass a search through the taps.
        slides = tuple(
            slide._replace(stride=max(slide.stride, slide.window)) if count == 1 else slide
            for slide, count in zip(self.slides, self.output_pixels(*shape[1:3]), strict=True)
        )
        images = Images(shape, slides, is_backward, source.dtype.itemsize)
        if is_backward:
            results = dict(dx=call.output("dx", shape, source.dtype))
        else:
            results = dict(y=call.output("y", images.output_shape, source.dtype))
            if winners is not None:
                results["winners"] = call.output("winners", images.output_shape, winners)
        cover = pool_cover(call.setting, images)
        kind = "no" if winners is None else "byte" if winners.itemsize == 1 else "real"
        options: Fields = dict(
            shape=cover.shape,
            dtype=dtype_option(source),
            pooling=pooling,
            winners=f"{kind}_winners",
        )
        # About four taps take as long as moving an element.
        cost = max(math.prod(shape), math.prod(images.output_shape) * taps_of(self.slides) // 4)
        call.launch(
            "pool_backward" if is_backward else "pool_forward",
            cover.grid(call.setting, cost),
            dict(options=options, cover=cover.params),
            call.given | results,
        )
        return call.run(results)


class _Taps(NamedTuple):
    """Sums up some consecutive taps of a window."""

    maximum: jax.Array
    # The value and position of the one that gets the gradient. A row of -1 marks no taps at all.
    value: jax.Array
    row: jax.Array
    column: jax.Array

    def joined(self, later: "_Taps") -> "_Taps":
        """The choice is XLA's. Its own maximum is not used, since on a CPU that can drop a NaN."""
        is_larger = (self.maximum >= later.maximum) | jnp.isnan(self.maximum)
        stays = ((self.value >= later.value) & (self.row >= 0)) | (later.row < 0)
        conditions = is_larger, stays, stays, stays
        return _Taps._make(map(lax.select, conditions, self, later))


class MaxPool(Pool):
    """Saves the *winner* of each window: the number of its largest tap, in row-major order."""

    name = "max_pool"
    FLOPS = (4, 4)

    def is_linear_in(self, names: Set[str]) -> bool:
        return False

    def _winners_dtype(self, real: np.dtype) -> np.dtype:
        return np.dtype(np.uint8) if taps_of(self.slides) <= 256 else real

    def _corners(self, shape: Shape) -> tuple[jax.Array, jax.Array]:
        """The row and column, in the padded x, of each window's first tap."""
        rows, columns = (lax.broadcasted_iota(np.int32, shape, len(shape) - n) for n in (3, 2))
        return rows * np.int32(self.slides[0].stride), columns * np.int32(self.slides[1].stride)

    def _slices(self, padded: jax.Array, shape: Shape) -> Iterator[jax.Array]:
        """For each tap, the pixels that it links with a y of that shape."""
        window, strides, _ = self._window(padded.ndim)
        for start in itertools.product(*map(range, window)):
            axes = zip(start, shape, strides, strict=True)
            ends = [first + (count - 1) * stride + 1 for first, count, stride in axes]
            yield lax.slice(padded, start, ends, strides)

    def _takes_slices(self, shape: Shape) -> bool:
        return taps_of(self.slides) <= _MOST_SLICES and 0 not in shape

    def reference(self, inputs: ImageInputs) -> tuple[jax.Array, jax.Array]:
        x, lowest = inputs.x, np.array(-np.inf, inputs.x.dtype)
        (window, strides, padding), shape = self._window(x.ndim), self.output_shape(x.shape)
        padded = jnp.pad(x, padding, constant_values=lowest)
        places = (lax.broadcasted_iota(np.int32, padded.shape, x.ndim - n) for n in (3, 2))
        pixels = _Taps(padded, padded, *places)
        if self._takes_slices(shape):
            taps = map(_Taps, *(self._slices(array, shape) for array in pixels))
            found = functools.reduce(_Taps.joined, taps)
        else:
            none = _Taps._make(map(jnp.asarray, [lowest, lowest, np.int32(-1), np.int32(-1)]))
            found = lax.reduce_window(pixels, none, _Taps.joined, window, strides)
        top, left = self._corners(shape)
        winners = (found.row - top) * np.int32(self.slides[1].window) + (found.column - left)
        return found.maximum, winners.astype(self._winners_dtype(compute_dtype(x)))

    def resume(self, inputs: ImageInputs, saved: jax.Array | None) -> jax.Array:
        """Picks the winners from x."""
        x, winners = inputs.x, required(saved).astype(np.int32)
        padded = jnp.pad(x.astype(compute_dtype(x)), self._window(x.ndim)[2])
        if self._takes_slices(winners.shape):
            slices = enumerate(self._slices(padded, winners.shape))
            picked = [jnp.where(winners == tap, pixels, 0) for tap, pixels in slices]
            return total(picked).astype(x.dtype)
        top, left = self._corners(winners.shape)
        down, right = jnp.divmod(winners, np.int32(self.slides[1].window))
        *batch, _, _, channels = jnp.indices(winners.shape, np.int32, sparse=True)
        return padded[*batch, top + down, left + right, channels].astype(x.dtype)

    def launch(self, call: ImageCall, shape: Shape, save: bool) -> Arrays:
        has_winners = save or "winners" in call.given
        dtype = self._winners_dtype(call.setting.real) if has_winners else None
        return self._launch(call, shape, "maximum", dtype)


@dataclasses.dataclass(frozen=True)
class AveragePool(Pool):
    counts_padding: bool

    name = "avg_pool"

    def __call__(self, x: jax.Array, request: Request) -> jax.Array:
        """A window over the whole image leaves the kernel too few threads, so that is a mean."""
        if request is None and self.is_global(x.shape[-3:-1]):
            return x.mean((-3, -2), compute_dtype(x), keepdims=True).astype(x.dtype)
        return super().__call__(x, request)

    def reference(self, inputs: ImageInputs) -> tuple[jax.Array, None]:
        def sums(x: jax.Array) -> jax.Array:
            return lax.reduce_window(x, np.array(0, x.dtype), lax.add, *self._window(x.ndim))

        x = inputs.x.astype(compute_dtype(inputs.x))
        ones = jnp.ones((1,) * (x.ndim - 3) + (*x.shape[-3:-1], 1), x.dtype)
        counts = taps_of(self.slides) if self.counts_padding else sums(ones)
        return (sums(x) / counts).astype(inputs.x.dtype), None

    def launch(self, call: ImageCall, shape: Shape, save: bool) -> Arrays:
        return self._launch(call, shape, "average" if self.counts_padding else "average_inside")


def _slides(
    images: ImageArguments, window_shape: Sizes, strides: Sizes | None, padding: Padding
) -> tuple[Slide, ...]:
    window = images.sizes("window_shape", window_shape)
    slides = images.slides(window, 1 if strides is None else strides, padding)
    if taps_of(slides) > MOST_TAPS:
        raise images.check.value_error(
            f"window_shape may span at most {MOST_TAPS} pixels; got {window_shape!r}"
        )
    if not isinstance(padding, str):
        images.check_not_negative(padding, [(slide.before, slide.after) for slide in slides])
    return slides


def max_pool(
    x: ArrayLike,
    window_shape: Sizes,
    strides: Sizes | None = None,
    padding: Padding = "VALID",
    *,
    channel_axis: int = -1,
    backend: str | None = None,
) -> jax.Array:
    """Returns the maximum of each window, as `flax.linen.max_pool` does.

    A window with a NaN gives NaN. As in XLA, the gradient goes to the first of equal maxima, in
    row-major order. The backward pass keeps one byte for each element of the result, and not x. A
    window of more than 256 pixels keeps one float.

    Args:
        x: A batch with one or two spatial axes.
        window_shape: One number, or one for each spatial axis.
        strides: Likewise. As in flax the default is 1, and not the size of the window.
        padding: `"SAME"`, `"SAME_LOWER"`, `"VALID"`, or a (before, after) pair for each spatial
            axis. The padding counts as minus infinity.
        channel_axis: -1 or 1. Channels first cost a transpose of x and of the result.
        backend: One of `jaxmps.backends()`. By default it is chosen for the device.
    """
    images = ImageArguments.of(Checker("max_pool"), x, channel_axis)
    pool = MaxPool(_slides(images, window_shape, strides, padding))
    return images.like_x(pool(images.channels_last(), images.check.backend(backend)))


def avg_pool(
    x: ArrayLike,
    window_shape: Sizes,
    strides: Sizes | None = None,
    padding: Padding = "VALID",
    *,
    count_include_pad: bool = True,
    channel_axis: int = -1,
    backend: str | None = None,
) -> jax.Array:
    """Returns the mean of each window in x's type, as `flax.linen.avg_pool` does.

    Args:
        x: A batch with one or two spatial axes.
        window_shape: One number, or one for each spatial axis.
        strides: Likewise. As in flax the default is 1, and not the size of the window.
        padding: `"SAME"`, `"SAME_LOWER"`, `"VALID"`, or a (before, after) pair for each spatial
            axis.
        count_include_pad: Whether the padding counts as zeros, or is left out of the mean.
        channel_axis: -1 or 1. Channels first cost a transpose of x and of the result.
        backend: One of `jaxmps.backends()`. By default it is chosen for the device.
    """
    images = ImageArguments.of(Checker("avg_pool"), x, channel_axis)
    slides = _slides(images, window_shape, strides, padding)
    is_unpadded = all(slide.before == slide.after == 0 for slide in slides)
    pool = AveragePool(slides, bool(count_include_pad) or is_unpadded)
    return images.like_x(pool(images.channels_last(), images.check.backend(backend)))
