"""A mean and a variance in plain JAX, in two rounds of reductions, over a float's whole range."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import export, lax

from ..._jax.pointwise import unfoldable

# Between the steps of a norm, a variance that overflows is stored as minus the standard deviation,
# which always fits. These numbers are those of native/kernels/lib/moments.h.
OVERFLOW_MARK = -(2.0**63)
SHRINK = 2.0**-80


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
    shrunk = share * sum(jnp.square(unfoldable(x * SHRINK)) for x in (own, gap - offset))
    terms = [jnp.where(has_overflowed, jnp.inf, plain), lax.stop_gradient(shrunk)]
    plain, shrunk = jnp.unstack(total(jnp.stack(terms, -1)), axis=-1)
    variance = stored_variance(plain, jnp.sqrt(lax.stop_gradient(shrunk)) / SHRINK)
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


# From each size on, the unit in which float32 can hold the squares. Powers of two round nothing.
_UNITS = {2.0**30: 2.0**48, 2.0**70: 2.0**96}
# Of the mean square about the pivot: a smaller variance is only that one's rounding.
_NOISE = 2.0**-16


class Reductions(NamedTuple):
    """Over the elements of each statistic that the mask keeps. Results broadcast to the array."""

    sum: Callable[[jax.Array], jax.Array]
    max: Callable[[jax.Array], jax.Array]


class Spread(NamedTuple):
    mean: jax.Array
    in_units: jax.Array  # the variance, over the unit's square
    unit: jax.Array

    @property
    def variance(self) -> jax.Array:
        return self.in_units * self.unit * self.unit

    @property
    def stored_variance(self) -> jax.Array:
        return stored_variance(self.variance, jnp.sqrt(self.in_units) * self.unit)


def spread_of(x: jax.Array, count: jax.Array, over: Reductions) -> Spread:
    """The second round measures from the first one's mean, and corrects its rounding."""
    rough, top = over.sum(x) / count, over.max(x)
    # A sum that overflows gives NaN, unless its terms are equal.
    pivot = jnp.where(jnp.isfinite(rough), rough, top)
    # No element is further from 0 than 2 * count times this size.
    size, unit = jnp.maximum(jnp.abs(pivot), top), jnp.ones_like(pivot)
    for least, larger in _UNITS.items():
        unit = jnp.where(size < least, unit, larger)
    gap = (x - pivot) * (1 / unit)
    offset, square = over.sum(gap) / count, over.sum(gap * gap) / count
    variance = square - offset * offset
    variance = jnp.where(jnp.isfinite(rough) | (square == 0), variance, jnp.nan)
    variance = jnp.where(variance < _NOISE * square, 0, variance)
    return Spread(finite_or_nan(pivot + offset * unit), finite_or_nan(variance), unit)
