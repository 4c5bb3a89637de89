"""The row norms in plain JAX: their specification, and the source of higher derivatives.

First derivatives are factored as in the kernels, so that the two have the same range, and agree at
infinities and NaN.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.pointwise import anew, parted, times, total, unfoldable, varied
from ..activation import activate
from .moments import SHRINK, Reductions, finite_or_nan, spread_of
from .row_spec import RowInputs, RowNormSpec, RowOutputs, RowStatistics

# The keywords of JAX's collectives, for rows that span several shards.
Across = Mapping[str, Any] | None


def total_of(inputs: RowInputs) -> jax.Array:
    if inputs.branch is None:
        return inputs.x
    with jax.numpy_dtype_promotion("standard"):
        exact = inputs.x + inputs.branch
    # XLA may otherwise skip a rounding that is followed by a widening.
    info = jnp.finfo(exact.dtype)
    is_bfloat = exact.dtype == jnp.bfloat16
    return lax.reduce_precision(exact, info.nexp, info.nmant) if is_bfloat else unfoldable(exact)


def _reductions(across: Across, mask: jax.Array | None) -> Reductions:
    def kept(values: jax.Array, other: float) -> jax.Array:
        return values if mask is None else jnp.where(mask, values, other)

    def row_sums(values: jax.Array) -> jax.Array:
        own = kept(values, 0).sum(-1, keepdims=True)
        return lax.psum(own, **across) if across else own

    def row_maxima(values: jax.Array) -> jax.Array:
        own = kept(values, -jnp.inf).max(-1, keepdims=True, initial=-jnp.inf)
        return lax.pmax(own, **across) if across else own

    return Reductions(row_sums, row_maxima)


def _count(across: Across, x: jax.Array, mask: jax.Array | None) -> jax.Array:
    if mask is None and across is None:
        return jnp.full((1,) * x.ndim, x.shape[-1], x.dtype)
    return _reductions(across, mask).sum(jnp.ones_like(x, "int32")).astype(x.dtype)


def measure(spec: RowNormSpec, inputs: RowInputs, across: Across = None) -> RowStatistics:
    """Without derivatives: `normalize` adds those."""
    x, mask = lax.stop_gradient(total_of(inputs)).astype(spec.real), inputs.mask
    over, count = _reductions(across, mask), _count(across, x, mask)
    mean, divisor = None, jnp.maximum(count, 1)
    if spec.centred:
        spread = spread_of(x, divisor, over)
        mean, variance = spread.mean, spread.variance
        beyond_range = lax.rsqrt(spread.in_units) / spread.unit
    else:
        variance = over.sum(x * x) / divisor
        shrunk = finite_or_nan(over.sum(jnp.square(unfoldable(x * SHRINK))) / divisor)
        beyond_range = lax.rsqrt(shrunk) * SHRINK
    rstd = jnp.where(jnp.isfinite(variance), lax.rsqrt(variance + spec.epsilon), beyond_range)
    kept = RowStatistics(mean, rstd, None if mask is None else count)
    return jax.tree.map(lambda column: column[..., 0], kept)


class _Affine(NamedTuple):
    x: jax.Array
    mask: jax.Array | None
    mean: jax.Array | None
    rstd: jax.Array
    gamma: jax.Array | None = None

    def repeated(self, uses: int = 1) -> "_Affine":
        if self.mean is None:
            return self._replace(rstd=anew(self.rstd, uses))
        return self._replace(mean=anew(self.mean, uses))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scaled(across: Across, given: _Affine) -> tuple[jax.Array, jax.Array]:
    """The standardised rows times gamma, and the rstds, with all that they owe to x."""
    z = (given.x if given.mean is None else given.x - given.mean) * given.rstd
    return z if given.gamma is None else z * given.gamma, given.rstd


@functools.partial(_scaled.defjvp, symbolic_zeros=True)
def _scaled_jvp(
    across: Across, primals: tuple[_Affine], tangents: tuple[_Affine]
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    (given,), (x, mask, mean, _, gamma), moved = primals, primals[0], varied(*tangents)
    z, rstd = _scaled(across, given)
    over, count = _reductions(across, mask), jnp.maximum(_count(across, x, mask), 1)
    # Padding may hold NaN, so with a mask a cotangent of 0 wins over anything.
    multiply = jnp.multiply if mask is None else times

    def standard(uses: int) -> jax.Array:
        return _scaled(across, given._replace(gamma=None).repeated(uses))[0]

    def average(tangent: jax.Array) -> jax.Array:
        # Fused with what follows it, a CPU's sum would need every broadcast there stored.
        return parted(over.sum(tangent) / count)

    def scaled(tangent: jax.Array) -> jax.Array:
        return tangent if gamma is None else tangent * gamma

    # All that multiplies the standardised rows does so at once, as their product is a pass.
    terms, factors, drstd = [], [], jnp.zeros_like(rstd)
    if "gamma" in moved:
        factors.append(jnp.broadcast_to(moved["gamma"], x.shape))
    if "x" in moved:
        dx = multiply(moved["x"], rstd)
        slope = average(multiply(dx, standard(2)))
        terms.append(multiply(scaled(moved["x"]), rstd))
        terms += [] if mean is None else [scaled(-average(dx))]
        factors.append(jnp.broadcast_to(scaled(-slope), x.shape))
        drstd = -multiply(slope, rstd)
    terms.append(multiply(parted(total(factors)), standard(1)))
    return (z, rstd), (total(terms), drstd)


def finish(
    spec: RowNormSpec, inputs: RowInputs, affine: Callable[[jax.Array], jax.Array]
) -> RowOutputs:
    # Converted once for both uses, so that its gradient is rounded once.
    stored = total_of(inputs)
    x = stored.astype(spec.real)
    y = activate(spec.activation, spec.negative_slope, affine(x)).astype(spec.dtype)
    return RowOutputs(y, x.astype(stored.dtype) if spec.returns_total else None)


def normalize(
    spec: RowNormSpec, inputs: RowInputs, known: RowStatistics, across: Across = None, uses: int = 0
) -> RowOutputs:
    """`known` are the total's own statistics, which this has been given `uses` times before."""
    mean, rstd, _ = jax.tree.map(lambda of_rows: of_rows[..., None], known)

    def affine(x: jax.Array) -> jax.Array:
        given = _Affine(x, inputs.mask, mean, rstd, inputs.gamma)
        z, _ = _scaled(across, given.repeated(uses))
        return z if inputs.beta is None else z + inputs.beta

    return finish(spec, inputs, affine)
