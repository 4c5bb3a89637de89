"""The row norms in plain JAX: their specification, and the source of higher derivatives.

First derivatives are factored as in the kernels, so that the two have the same range, and agree at
infinities and NaN.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ..._jax.pointwise import parted, times, total, unfoldable
from ..activation import activate
from ..norm.statistics import finite_or_nan
from .spec import RowInputs, RowNormSpec, RowOutputs, RowStatistics

# As in native/kernels/row_norm/row_norm_forward.metal.
_SHRINK = 2.0**-80

# Completes sums over the local part of rows that span several shards.
Across = Callable[[jax.Array], jax.Array] | None


def total_of(inputs: RowInputs) -> jax.Array:
    if inputs.branch is None:
        return inputs.x
    with jax.numpy_dtype_promotion("standard"):
        exact = inputs.x + inputs.branch
    # XLA may otherwise skip a rounding that is followed by a widening.
    info = jnp.finfo(exact.dtype)
    is_bfloat = exact.dtype == jnp.bfloat16
    return lax.reduce_precision(exact, info.nexp, info.nmant) if is_bfloat else unfoldable(exact)


def _sum(across: Across, values: jax.Array, mask: jax.Array | None) -> jax.Array:
    sums = (values if mask is None else jnp.where(mask, values, 0)).sum(-1, keepdims=True)
    return across(sums) if across else sums


def _count(across: Across, x: jax.Array, mask: jax.Array | None) -> jax.Array:
    if mask is None and across is None:
        return jnp.full((1,) * x.ndim, x.shape[-1], x.dtype)
    return _sum(across, jnp.ones_like(x, "int32"), mask).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _standardise(
    spec: RowNormSpec, across: Across, x: jax.Array, mask: jax.Array | None
) -> tuple[jax.Array, ...]:
    """The standardised rows, the reciprocals of their deviations, and their means."""
    count = jnp.maximum(_count(across, x, mask), 1)
    mean = jnp.zeros_like(x, shape=(*x.shape[:-1], 1))
    if spec.centred:
        # A second pass corrects the first one's rounding, so that a constant is its own mean.
        rough = _sum(across, x, mask) / count
        mean = finite_or_nan(rough + _sum(across, x - rough, mask) / count)
    gap = x - mean
    variance = _sum(across, gap * gap, mask) / count
    shrunk = finite_or_nan(_sum(across, jnp.square(unfoldable(gap * _SHRINK)), mask) / count)
    reciprocal = jnp.where(
        jnp.isfinite(variance),
        lax.rsqrt(variance + spec.epsilon),
        lax.rsqrt(shrunk + spec.epsilon * _SHRINK**2) * _SHRINK,
    )
    return gap * reciprocal, reciprocal, mean


@_standardise.defjvp
def _standardise_jvp(
    spec: RowNormSpec,
    across: Across,
    primals: tuple[jax.Array, jax.Array | None],
    tangents: tuple[jax.Array, object],
) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, ...]]:
    (x, mask), dx = primals, tangents[0]
    standard, reciprocal, mean = results = _standardise(spec, across, x, mask)
    count = jnp.maximum(_count(across, x, mask), 1)
    # Padding may hold NaN, so with a mask a cotangent of 0 wins over anything.
    multiply = jnp.multiply if mask is None else times
    scaled = multiply(dx, reciprocal)
    slope = _sum(across, multiply(scaled, standard), mask) / count
    terms = [scaled, -multiply(slope, standard)]
    dmean = jnp.zeros_like(mean)
    if spec.centred:
        terms.append(-(_sum(across, scaled, mask) / count))
        dmean = _sum(across, dx, mask) / count
    return results, (total(terms), -multiply(slope, reciprocal), dmean)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scaled(is_masked: bool, standard: jax.Array, gamma: jax.Array) -> jax.Array:
    return standard * gamma


@functools.partial(_scaled.defjvp, symbolic_zeros=True)
def _scaled_jvp(
    is_masked: bool, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (standard, gamma), (dstandard, dgamma) = primals, tangents
    terms = [] if isinstance(dstandard, SymbolicZero) else [dstandard * gamma]
    if not isinstance(dgamma, SymbolicZero):
        multiply = times if is_masked else jnp.multiply
        terms.append(multiply(parted(dgamma, standard), standard))
    return _scaled(is_masked, standard, gamma), total(terms)


def normalize(
    spec: RowNormSpec, inputs: RowInputs, across: Across = None
) -> tuple[RowOutputs, RowStatistics]:
    # Converted once for both uses, so that its gradient is rounded once.
    stored = total_of(inputs)
    x = stored.astype(spec.real)
    z, reciprocal, mean = _standardise(spec, across, x, inputs.mask)
    if inputs.gamma is not None:
        z = _scaled(inputs.mask is not None, z, inputs.gamma)
    if inputs.beta is not None:
        z = z + inputs.beta
    y = activate(spec.activation, spec.leak, z).astype(spec.dtype)
    counts = None if inputs.mask is None else _count(across, x, inputs.mask)[..., 0]
    return (
        RowOutputs(y, x.astype(stored.dtype) if spec.returns_total else None),
        RowStatistics(mean[..., 0] if spec.centred else None, reciprocal[..., 0], counts),
    )
