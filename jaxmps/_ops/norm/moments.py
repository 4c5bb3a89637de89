"""Measures and merges means and variances in plain JAX, over a float's whole range.

A variance can overflow although its elements do not. Between the steps of a norm it is then stored
as minus the standard deviation, which always fits, as in native/kernels/lib/moments.h.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import export, lax
from jax.typing import DTypeLike

from ..._jax.workarounds import simplification_barrier
from ..._plan.device import header_constant

# A stored variance below this is minus a standard deviation.
OVERFLOW_MARK = float.fromhex(header_constant("OVERFLOW_MARK"))
# In case a sum of squares overflows, `merge` also sums them with the numbers scaled by this.
_SHRINK = float.fromhex(header_constant("SHRINK"))
# Elements that reach a key's magnitude are measured in the unit that it maps to, so that float32
# can hold their squares. Dividing by a power of two is exact.
_UNITS = {2.0**30: 2.0**48, 2.0**70: 2.0**96}
# A variance below this fraction of the mean square about the pivot is rounding error, so it is 0.
_NOISE = 2.0**-16

# The keywords of JAX's collectives, for a statistic that spans named axes.
Across = Mapping[str, Hashable] | None


class Moments(NamedTuple):
    """Statistics per channel. `variance` is biased, and `count` is an integer."""

    mean: jax.Array
    variance: jax.Array
    count: jax.Array  # type: ignore[assignment]


export.register_namedtuple_serialization(Moments, serialized_name="jaxmps.Moments")


def finite_or_nan(statistic: jax.Array) -> jax.Array:
    """Turns infinity into NaN: an infinite variance would silently normalise everything to 0."""
    # A constant NaN would stop a healthy program under `jax.debug_nans` and `jax.disable_jit`.
    return statistic + lax.stop_gradient(statistic - statistic)


def stored_variance(variance: jax.Array, deviation: jax.Array) -> jax.Array:
    """The variance, or if that has overflowed, minus the standard deviation."""
    return finite_or_nan(jnp.where(jnp.isfinite(variance), variance, -deviation))


class VarianceOptions(NamedTuple):
    epsilon: float
    overflow_mark: float  # -inf for a caller's own variance, which is never a standard deviation


def standard_deviation(stored: jax.Array, options: VarianceOptions) -> jax.Array:
    """Returns sqrt(variance + epsilon), given a `stored_variance`."""
    return jnp.where(stored < options.overflow_mark, -stored, jnp.sqrt(stored + options.epsilon))


def reported(stored: Moments) -> Moments:
    """Returns the moments as users see them: a variance that has overflowed is NaN."""
    nan_or_zero = jnp.sqrt(jnp.minimum(lax.stop_gradient(stored.variance), 0))
    return stored._replace(variance=stored.variance + nan_or_zero)


def merge(
    parts: Moments,
    total: Callable[[jax.Array], jax.Array],
    largest: Callable[[jax.Array], jax.Array],
) -> Moments:
    """The moments of the union of the parts, given a sum and a maximum over them."""
    count = total(parts.count)
    share = parts.count.astype(parts.mean.dtype) / jnp.maximum(count, 1).astype(parts.mean.dtype)
    # One part's mean is the pivot, so that equal means merge exactly and large ones stay accurate.
    pivot = largest(lax.stop_gradient(jnp.where(parts.count > 0, parts.mean, -jnp.inf)))
    pivot = jnp.where(jnp.isfinite(pivot), pivot, 0)
    gap = jnp.where(parts.count > 0, parts.mean - pivot, 0)
    offset = total(share * gap)
    # Multiply by the share first, since the square alone may overflow for a small part.
    plain = share * parts.variance + share * (gap - offset) * (gap - offset)
    has_overflowed = parts.variance < OVERFLOW_MARK
    own = jnp.where(has_overflowed, parts.variance, jnp.sqrt(jnp.abs(parts.variance)))
    shrunk = share * sum(
        jnp.square(simplification_barrier(x * _SHRINK)) for x in (own, gap - offset)
    )
    terms = [jnp.where(has_overflowed, jnp.inf, plain), lax.stop_gradient(shrunk)]
    plain, shrunk = jnp.unstack(total(jnp.stack(terms, -1)), axis=-1)
    variance = stored_variance(plain, jnp.sqrt(lax.stop_gradient(shrunk)) / _SHRINK)
    return Moments(pivot + offset, variance, count)


def merge_named(part: Moments, axis_name: tuple[Hashable, ...]) -> Moments:
    """Merges over named axes in four collectives, whose size does not grow with the devices."""
    return merge(part, lambda a: lax.psum(a, axis_name), lambda a: lax.pmax(a, axis_name))


def merge_stacked(parts: Moments) -> Moments:
    """Merges along axis 0."""
    if parts.mean.shape[0] != 1:
        parts = merge(
            parts,
            lambda a: a.sum(0, dtype=a.dtype, keepdims=True),
            lambda a: a.max(0, keepdims=True, initial=-jnp.inf),
        )
    return Moments(*(part[0] for part in parts))


def masked(values: jax.Array, mask: jax.Array | None, other: float = 0) -> jax.Array:
    return values if mask is None else jnp.where(mask, values, other)


def pooled(
    values: jax.Array, group_size: int, reduce: Callable[..., jax.Array] = jnp.sum
) -> jax.Array:
    """Replaces each channel's number by the sum, or another reduction, over its group."""
    if group_size == 1:
        return values
    groups = reduce(values.reshape(values.size // group_size, group_size), 1)
    return jnp.repeat(groups.astype(values.dtype), group_size).reshape(values.shape)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class StatisticAxes:
    """Reduces over the elements that one statistic covers, keeping the array's rank."""

    axes: tuple[int, ...]
    group_size: int = 1  # adjacent entries of the one remaining axis
    across: Across = dataclasses.field(default=None, hash=False)  # if it also spans named axes

    @property
    def is_row(self) -> bool:
        """Only a row norm has a negative axis: the channel norms count theirs from the front."""
        return self.axes == (-1,)

    def sum(self, values: jax.Array, mask: jax.Array | None) -> jax.Array:
        own = masked(values, mask).sum(self.axes, values.dtype, keepdims=True)
        return pooled(lax.psum(own, **self.across) if self.across else own, self.group_size)

    def max(self, values: jax.Array, mask: jax.Array | None) -> jax.Array:
        own = masked(values, mask, -jnp.inf).max(self.axes, keepdims=True, initial=-jnp.inf)
        whole = lax.pmax(own, **self.across) if self.across else own
        return pooled(whole, self.group_size, jnp.max)

    def count(self, x: jax.Array, mask: jax.Array | None, dtype: DTypeLike) -> jax.Array:
        if mask is not None or self.across:
            return self.sum(jnp.ones_like(x, dtype), mask)
        size = math.prod(x.shape[axis] for axis in self.axes) * self.group_size
        return jnp.full((1,) * x.ndim, size, dtype)


class Measurement(NamedTuple):
    mean: jax.Array
    in_units: jax.Array  # the variance, divided by the square of the unit
    unit: jax.Array

    @property
    def variance(self) -> jax.Array:
        return self.in_units * self.unit * self.unit

    @property
    def stored_variance(self) -> jax.Array:
        return stored_variance(self.variance, jnp.sqrt(self.in_units) * self.unit)

    def rstd(self, epsilon: float) -> jax.Array:
        """1 / sqrt(variance + epsilon). Epsilon is negligible if the variance overflows."""
        beyond_range = lax.rsqrt(self.in_units) / self.unit
        return jnp.where(
            jnp.isfinite(self.variance), lax.rsqrt(self.variance + epsilon), beyond_range
        )


def _unit_for(size: jax.Array) -> jax.Array:
    unit = jnp.ones_like(size)
    for least, larger in _UNITS.items():
        unit = jnp.where(size < least, unit, larger)
    return unit


def measure_variance(
    over: StatisticAxes,
    x: jax.Array,
    mask: jax.Array | None,
    count: jax.Array,
    centred: bool = True,
) -> Measurement:
    """Measures the mean and variance. Unless `centred`, the mean is taken to be 0, as in RMS norm.

    A first round of reductions finds the unit, and a rough mean to use as the pivot. The second
    measures the distances from the pivot, which also corrects the mean's rounding error.
    """
    divisor = jnp.maximum(count, 1).astype(x.dtype)

    def average(values: jax.Array) -> jax.Array:
        return over.sum(values, mask) / divisor

    if not centred:
        unit = _unit_for(over.max(jnp.abs(x), mask))
        square = average(jnp.square(x * (1 / unit)))
        return Measurement(jnp.zeros_like(unit), finite_or_nan(square), unit)
    rough, top = average(x), over.max(x, mask)
    # If the sum overflows, the variance below is NaN, unless all the elements are equal.
    pivot = jnp.where(jnp.isfinite(rough), rough, top)
    # No element is further from 0 than 2 * count times this size.
    unit = _unit_for(jnp.maximum(jnp.abs(pivot), top))
    gap = (x - pivot) * (1 / unit)
    offset, square = average(gap), average(gap * gap)
    variance = square - offset * offset
    variance = jnp.where(jnp.isfinite(rough) | (square == 0), variance, jnp.nan)
    variance = jnp.where(variance < _NOISE * square, 0, variance)
    return Measurement(finite_or_nan(pivot + offset * unit), finite_or_nan(variance), unit)
