"""A mean and a variance in plain JAX, in two rounds of reductions, over a float's whole range."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .statistics import finite_or_nan, stored_variance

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
