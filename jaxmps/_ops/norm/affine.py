"""The step that every norm ends in, `(x - mean) / deviation * gamma + beta`, in plain JAX.

The first derivatives are written out and factored as in the kernels, so that the two have the same
range, and agree at infinities and NaN. They go through the standard deviation, since the variance's
gradient is smaller by that factor again, and can underflow.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..._jax.arrays import total
from ..._jax.pointwise import times, varied
from ..._jax.workarounds import cse_barrier, fusion_barrier, simplification_barrier
from .moments import StatisticAxes, masked

_Multiply = Callable[[jax.Array, jax.Array], jax.Array]


class Affine(NamedTuple):
    """The arrays have x's rank, and broadcast to it."""

    over: StatisticAxes
    x: jax.Array
    mask: jax.Array | None
    mean: jax.Array | None  # RMS norm has none
    deviation: jax.Array  # sqrt(variance + epsilon)
    gamma: jax.Array | None = None
    beta: jax.Array | None = None

    def multiply(self, tangent: jax.Array, factor: jax.Array) -> jax.Array:
        """Padding may hold NaN, so with a mask a cotangent of 0 times anything is 0."""
        return tangent * factor if self.mask is None else times(tangent, factor)

    @property
    def multiply_statistic(self) -> _Multiply:
        """Multiplies a statistic's tangent. Only a row can be all padding, and so needs care."""
        return self.multiply if self.over.is_row else jnp.multiply

    def scaled(self, values: jax.Array, multiply: _Multiply = jnp.multiply) -> jax.Array:
        """`values * gamma / deviation`. A channel's two factors are multiplied first."""
        rstd = 1 / self.deviation
        if self.gamma is None:
            return multiply(values, rstd)
        if self.over.is_row:
            return multiply(values, rstd) * self.gamma
        return multiply(values, self.gamma * rstd)

    def recomputed(self, uses: int = 1) -> "Affine":
        """Hides the step from CSE with that many earlier `uses`, so that no temporary is stored."""
        if self.mean is None:
            return self._replace(deviation=cse_barrier(self.deviation, uses))
        return self._replace(mean=cse_barrier(self.mean, uses))

    def standardised(self, uses: int) -> jax.Array:
        return affine(self.recomputed(uses)._replace(gamma=None, beta=None))


@jax.custom_jvp
def affine(given: Affine) -> jax.Array:
    z = given.scaled(given.x if given.mean is None else given.x - given.mean)
    return z if given.beta is None else z + given.beta


@functools.partial(affine.defjvp, symbolic_zeros=True)
def _affine_jvp(primals: tuple[Affine], tangents: tuple[Affine]) -> tuple[jax.Array, jax.Array]:
    (given,), moved = primals, varied(*tangents)

    def joint_tangent(parameter: str, statistic: str) -> list[jax.Array]:
        """Joins a parameter's tangent with a statistic's, so that one sum gives both gradients."""
        # XLA would merge a parameter's sum over images with that over pixels, in a further pass.
        terms = [simplification_barrier(moved[parameter])] if parameter in moved else []
        if statistic in moved:
            terms.append(-given.scaled(moved[statistic], given.multiply_statistic))
        return [jnp.broadcast_to(total(terms), given.x.shape)] if terms else []

    terms = joint_tangent("beta", "mean")
    for slope in joint_tangent("gamma", "deviation"):
        terms.append(given.multiply(fusion_barrier(slope), given.standardised(uses=1)))
    if "x" in moved:
        terms.append(given.scaled(moved["x"], given.multiply))
    return affine(given), total(terms)


class Statistics(NamedTuple):
    """These have x's rank too. RMS norm has no mean, and only batch norm needs its variance."""

    mean: jax.Array | None
    variance: jax.Array | None
    deviation: jax.Array


def statistics_tangents(
    given: Affine, count: jax.Array, dx: jax.Array, has_variance: bool
) -> Statistics:
    """Returns the tangents of x's statistics, each of which covers `count` elements."""
    over, x, mask, mean = given[:4]
    divisor = jnp.maximum(count, 1).astype(x.dtype)

    def average(tangent: jax.Array) -> jax.Array:
        found = over.sum(tangent, mask) / divisor
        # A CPU would fuse a sum along rows with what follows, and store every broadcast there.
        return fusion_barrier(found) if over.is_row else found

    ddeviation = average(given.multiply_statistic(dx, masked(given.standardised(uses=3), mask)))
    if mean is None:
        return Statistics(None, None, ddeviation)
    gap = masked(x - cse_barrier(mean, uses=4), mask)
    return Statistics(average(dx), average(dx * (2 * gap)) if has_variance else None, ddeviation)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def own_statistics(
    over: StatisticAxes, x: jax.Array, mask: jax.Array | None, count: jax.Array, known: Statistics
) -> Statistics:
    """Returns the `known` statistics of x, and attaches their derivatives of every order."""
    return known


@own_statistics.defjvp
def _own_statistics_jvp(
    over: StatisticAxes,
    primals: tuple[jax.Array, jax.Array | None, jax.Array, Statistics],
    tangents: tuple[jax.Array, ...],
) -> tuple[Statistics, Statistics]:
    x, mask, count, _ = primals
    found = own_statistics(over, *primals)
    given = Affine(over, x, mask, found.mean, found.deviation)
    return found, statistics_tangents(given, count, tangents[0], found.variance is not None)
