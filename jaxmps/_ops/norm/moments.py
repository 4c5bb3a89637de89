"""Means and variances in plain JAX, over a float's whole range: measuring them, and merging them.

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
# Merging sums the squares a second time, of the numbers times this, in case the first overflows.
_SHRINK = float.fromhex(header_constant("SHRINK"))
# Measuring divides elements that reach one of these sizes by its unit, so that float32 can hold
# their squares. Powers of two round nothing.
_UNITS = {2.0**30: 2.0**48, 2.0**70: 2.0**96}
# A variance below this share of the mean square about the pivot is only that one's rounding error.
_NOISE = 2.0**-16

# The keywords of JAX's collectives.
Across = Mapping[str, Hashable] | None


class Moments(NamedTuple):
    """Statistics per channel. `variance` is biased, and `count` is an integer."""

    mean: jax.Array
    variance: jax.Array
    count: jax.Array  # type: ignore[assignment]


export.register_namedtuple_serialization(Moments, serialized_name="jaxmps.Moments")


def finite_or_nan(statistic: jax.Array) -> jax.Array:
    """An infinite variance would silently normalise everything to 0."""
    # A constant NaN would stop a healthy program under `jax.debug_nans` and `jax.disable_jit`.
    return statistic + lax.stop_gradient(statistic - statistic)


def stored_variance(variance: jax.Array, deviation: jax.Array) -> jax.Array:
    """The variance, or if that has overflowed, minus the standard deviation."""
    return finite_or_nan(jnp.where(jnp.isfinite(variance), variance, -deviation))


class VarianceOptions(NamedTuple):
    epsilon: float
    overflow_mark: float  # -inf for a caller's own variance, which is never a standard deviation


def standard_deviation(stored: jax.Array, options: VarianceOptions) -> jax.Array:
    """With epsilon inside the root, from a stored variance."""
    return jnp.where(stored < options.overflow_mark, -stored, jnp.sqrt(stored + options.epsilon))


def reported(stored: Moments) -> Moments:
    """As users get them: a variance that has overflowed is NaN."""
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
    # Relative to one part's mean, so that equal means merge exactly and large ones lose nothing.
    pivot = largest(lax.stop_gradient(jnp.where(parts.count > 0, parts.mean, -jnp.inf)))
    pivot = jnp.where(jnp.isfinite(pivot), pivot, 0)
    gap = jnp.where(parts.count > 0, parts.mean - pivot, 0)
    offset = total(share * gap)
    # The share goes first, since a small part's square alone may overflow.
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
    """In four collectives, none of them larger than the moments."""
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
    """Given one number for each channel, gives each channel the sum over its group."""
    if group_size == 1:
        return values
    groups = reduce(values.reshape(values.size // group_size, group_size), 1)
    return jnp.repeat(groups.astype(values.dtype), group_size).reshape(values.shape)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class StatisticAxes:
    """The elements that one statistic covers. Its results keep the array's rank."""

    axes: tuple[int, ...]
    group_size: int = 1  # adjacent entries of the one remaining axis
    across: Across = dataclasses.field(default=None, hash=False)  # if it also spans named axes

    @property
    def is_row(self) -> bool:
        """The channel norms count their axes from the front."""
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
        """1 / sqrt(variance + epsilon). Epsilon is lost beside a variance that overflows."""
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
    """Unless it is `centred`, the mean is taken to be 0, as in RMS norm.

    A first round of reductions finds a rough mean and the unit. The second measures from that mean,
    and corrects its rounding.
    """

    divisor = jnp.maximum(count, 1).astype(x.dtype)

    def average(values: jax.Array) -> jax.Array:
        return over.sum(values, mask) / divisor

    if not centred:
        unit = _unit_for(over.max(jnp.abs(x), mask))
        square = average(jnp.square(x * (1 / unit)))
        return Measurement(jnp.zeros_like(unit), finite_or_nan(square), unit)
    rough, top = average(x), over.max(x, mask)
    # A sum that overflows gives NaN, unless its terms are equal.
    pivot = jnp.where(jnp.isfinite(rough), rough, top)
    # No element is further from 0 than 2 * count times this size.
    unit = _unit_for(jnp.maximum(jnp.abs(pivot), top))
    gap = (x - pivot) * (1 / unit)
    offset, square = average(gap), average(gap * gap)
    variance = square - offset * offset
    variance = jnp.where(jnp.isfinite(rough) | (square == 0), variance, jnp.nan)
    variance = jnp.where(variance < _NOISE * square, 0, variance)
    return Measurement(finite_or_nan(pivot + offset * unit), finite_or_nan(variance), unit)
