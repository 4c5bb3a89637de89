"""A mean and a variance in plain JAX, in two rounds of reductions, over a float's whole range."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .statistics import finite_or_nan

_LARGEST_UNIT = 2.0**100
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


def spread_of(x: jax.Array, count: jax.Array, over: Reductions) -> Spread:
    """The second round measures from the first one's mean, and corrects its rounding."""
    rough, top = over.sum(x) / count, over.max(x)
    # If the sum overflows, only equal numbers have a variance that does not.
    pivot = jnp.where(jnp.isfinite(rough), rough, top)
    # No element is further from 0 than 2 * count of these, so no sum of squares overflows.
    unit = jnp.clip(jnp.maximum(jnp.abs(pivot), top), 1, _LARGEST_UNIT)
    gap = (x - pivot) * (1 / unit)
    offset, square = over.sum(gap) / count, over.sum(gap * gap) / count
    variance = square - offset * offset
    variance = jnp.where(variance < _NOISE * square, 0, variance)
    return Spread(finite_or_nan(pivot + offset * unit), finite_or_nan(variance), unit)
