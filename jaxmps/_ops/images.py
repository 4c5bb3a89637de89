"""The arguments and the layout that operations on images share.

Users pass a batch with one or two spatial axes, and channels last or at axis 1. The kernels take
two spatial axes and channels last, so a sequence becomes an image of one row.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from .._checks import Checker
from .._plan.geometry.windows import Slide

# One number for all spatial axes, or one for each.
Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | Sequence[Sequence[int]]

# The kernels count positions along an axis in 32 bits, a few blocks past its padding.
_LONGEST_AXIS = 2**30
_LARGEST_STEP = 2**20
# Padding computes positions up to three times the length of its result, also in 32 bits.
LONGEST_RESULT = 2**29


def fits_kernels(size: int, slide: Slide) -> bool:
    length = size + abs(slide.before) + abs(slide.after) + slide.reach
    return length <= _LONGEST_AXIS and max(slide.stride, slide.dilation) <= _LARGEST_STEP


def _is_sequence(value: Sizes | Padding) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


class ImageArguments(NamedTuple):
    """Checks the arguments that describe images and windows."""

    check: Checker
    x: jax.Array
    channel_axis: int

    @classmethod
    def of(cls, check: Checker, x: ArrayLike, channel_axis: int) -> "ImageArguments":
        x = check.floating("x", x)
        if x.ndim not in (3, 4):
            raise check.value_error(
                "x must have a batch axis, one or two spatial axes and a channel axis; "
                f"got shape {x.shape}. For one example, pass x[None]."
            )
        axis = check.axis("channel_axis", channel_axis, x.shape)
        if axis not in (1, x.ndim - 1):
            raise check.value_error(f"channel_axis must be -1 or 1; got {channel_axis}")
        return cls(check, x, axis)

    @property
    def channels(self) -> int:
        return self.x.shape[self.channel_axis]

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        return self.x.shape[2:] if self.channel_axis == 1 else self.x.shape[1:-1]

    def sizes(self, name: str, value: Sizes) -> tuple[int, ...]:
        rank = len(self.spatial_shape)
        given = [*value] if _is_sequence(value) else [value] * rank  # type: ignore[misc]
        sizes = tuple(self.check.integer(name, size) for size in given)
        if len(sizes) != rank or not all(1 <= size <= _LARGEST_STEP for size in sizes):
            raise self.check.value_error(
                f"{name} must be an integer from 1 to {_LARGEST_STEP}, or one for each of the "
                f"{rank} spatial axes; got {value!r}"
            )
        return sizes

    def pairs(self, padding: Padding, alternatives: str) -> list[tuple[int, int]]:
        """`alternatives` says, for an error, what else the function takes as padding."""
        rank = len(self.spatial_shape)
        are_pairs = _is_sequence(padding) and all(_is_sequence(p) and len(p) == 2 for p in padding)
        if not are_pairs or len(padding) != rank:
            raise self.check.value_error(
                f"padding must be {alternatives} or a (before, after) pair for each of the "
                f"{rank} spatial axes; got {padding!r}"
            )
        count = functools.partial(self.check.integer, "padding")
        return [(count(pair[0]), count(pair[1])) for pair in padding]

    def slides(
        self, window: Sequence[int], strides: Sizes, padding: Padding, dilation: Sizes = 1
    ) -> tuple[Slide, ...]:
        """One for the rows and one for the columns."""
        shape, steps = self.spatial_shape, self.sizes("strides", strides)
        axes = zip(window, steps, self.sizes("dilation", dilation), strict=True)
        slides = [Slide(size, step, gap if size > 1 else 1) for size, step, gap in axes]
        if isinstance(padding, str) and padding.upper() in ("SAME", "SAME_LOWER", "VALID"):
            pairs = lax.padtype_to_pads(shape, [s.reach for s in slides], steps, padding)
        else:
            pairs = self.pairs(padding, "'SAME', 'VALID'")
        slides = [Slide(*slide[:3], *pair) for slide, pair in zip(slides, pairs, strict=True)]
        for size, slide in zip(shape, slides, strict=True):
            self._check_length(size, slide)
        return (Slide(), *slides)[-2:]

    def _check_length(self, size: int, slide: Slide) -> None:
        # A symbolic size is refused later, unless the reference runs.
        if not isinstance(size, int):
            return
        if size + slide.before + slide.after < 0:
            raise self.check.value_error(
                f"negative padding may remove at most the {size} pixels of its axis; "
                f"got {slide[3:]}"
            )
        if not fits_kernels(size, slide):
            raise self.check.value_error(
                f"a spatial axis with its padding and window must be at most {_LONGEST_AXIS} long; "
                f"got {size}, padding of {slide[3:]} and a window that spans {slide.reach}"
            )

    def check_not_negative(self, padding: Sizes | Padding, pairs: list[tuple[int, int]]) -> None:
        """`padding` is the argument as it was given, and `pairs` is what it means."""
        if any(min(pair) < 0 for pair in pairs):
            raise self.check.value_error(
                f"padding must not be negative; got {padding!r}. Slice x to crop it."
            )

    def check_result_length(self, name: str, value: Sizes | Padding, length: int) -> None:
        if isinstance(length, int) and length > LONGEST_RESULT:
            raise self.check.value_error(
                f"{name} may make a spatial axis at most {LONGEST_RESULT} long; got {value!r}, "
                f"which makes it {length}"
            )

    def channels_last(self) -> jax.Array:
        """x, as the kernels take it."""
        x = jnp.moveaxis(self.x, self.channel_axis, -1)
        return x if x.ndim == 4 else jnp.expand_dims(x, 1)

    def like_x(self, y: jax.Array) -> jax.Array:
        """Undoes `channels_last`, for a result."""
        return jnp.moveaxis(y if self.x.ndim == 4 else y.squeeze(1), -1, self.channel_axis)
