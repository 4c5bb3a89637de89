"""The norms in plain JAX: their specification, and the source of higher derivatives.

First derivatives are factored as in the kernels, so that the two have the same range, and agree at
infinities and NaN.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.pointwise import again_on_gpu, anew, parted, times, total, unfoldable, varied
from ..activation import PIECEWISE_LINEAR, activate, passes
from .channel_spec import NormInputs, NormSpec, ReluMask, required
from .moments import Moments, Reductions, spread_of, standard_deviation


def widened(spec: NormSpec, inputs: NormInputs) -> NormInputs:
    """Converts x once for all its uses, so that its gradient is rounded once."""
    return inputs._replace(x=inputs.x.astype(spec.real))


def along_channels(spec: NormSpec, values: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.expand_dims(values, [axis for axis in range(x.ndim) if axis != spec.channel_axis])


def pooled(
    spec: NormSpec, values: jax.Array, reduce: Callable[..., jax.Array] = jnp.sum
) -> jax.Array:
    """For each channel, the sum over the channels of its group."""
    if spec.group_size == 1:
        return values
    groups = values.reshape(values.size // spec.group_size, spec.group_size)
    return jnp.repeat(reduce(groups, 1).astype(values.dtype), spec.group_size)


def _kept(inputs: NormInputs, values: jax.Array, other: float = 0) -> jax.Array:
    return values if inputs.mask is None else jnp.where(inputs.mask, values, other)


def _other_axes(spec: NormSpec, x: jax.Array) -> tuple[int, ...]:
    return tuple(axis for axis in range(x.ndim) if axis != spec.channel_axis)


def _sum(spec: NormSpec, inputs: NormInputs, values: jax.Array) -> jax.Array:
    return pooled(spec, _kept(inputs, values).sum(_other_axes(spec, values), dtype=values.dtype))


def _count(spec: NormSpec, inputs: NormInputs) -> jax.Array:
    x, axis = inputs.x, spec.channel_axis
    if inputs.mask is not None:
        return _sum(spec, inputs, jnp.ones(x.shape, spec.count_dtype))
    sizes = [x.shape[other] for other in _other_axes(spec, x)]
    return jnp.full(x.shape[axis], math.prod(sizes) * spec.group_size, spec.count_dtype)


def _divisor(spec: NormSpec, count: jax.Array) -> jax.Array:
    return jnp.maximum(count, 1).astype(spec.real)


def measure(spec: NormSpec, inputs: NormInputs) -> Moments:
    """Without derivatives: `with_statistics` adds those."""
    x, count = lax.stop_gradient(inputs.x).astype(spec.real), _count(spec, inputs)

    def largest(values: jax.Array) -> jax.Array:
        own = _kept(inputs, values, -jnp.inf).max(_other_axes(spec, x), initial=-jnp.inf)
        return along_channels(spec, pooled(spec, own, jnp.max), x)

    over = Reductions(lambda values: along_channels(spec, _sum(spec, inputs, values), x), largest)
    spread = spread_of(x, along_channels(spec, _divisor(spec, count), x), over)
    return Moments(spread.mean.ravel(), spread.stored_variance.ravel(), count)


def deviation_of(spec: NormSpec, inputs: NormInputs) -> jax.Array:
    if inputs.deviation is not None:
        return inputs.deviation
    return standard_deviation(required(inputs.variance), spec.variance_options)


def _statistics_tangents(spec: NormSpec, inputs: NormInputs, dx: jax.Array) -> list[jax.Array]:
    """Those of the mean, the variance and the deviation."""
    x, mean = inputs.x, anew(required(inputs.mean), 3)
    gap = _kept(inputs, x - along_channels(spec, anew(mean), x))
    standard = _kept(inputs, _affine(spec, _Affine(x, None, mean, deviation_of(spec, inputs))))
    divisor = _divisor(spec, required(inputs.count))
    return [_sum(spec, inputs, term) / divisor for term in (dx, dx * (2 * gap), dx * standard)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def shares(spec: NormSpec, inputs: NormInputs) -> list[jax.Array]:
    """Zeros, with the derivatives by x that the mean, the variance and the deviation have."""
    return [jnp.zeros_like(required(inputs.mean))] * 3


@shares.defjvp
def _shares_jvp(
    spec: NormSpec, primals: tuple[NormInputs], tangents: tuple[NormInputs]
) -> tuple[list[jax.Array], list[jax.Array]]:
    return shares(spec, *primals), _statistics_tangents(spec, *primals, tangents[0].x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _statistics(
    spec: NormSpec, x: jax.Array, mask: jax.Array | None, known: Moments
) -> tuple[jax.Array, ...]:
    return known.mean, known.variance, standard_deviation(known.variance, spec.variance_options)


@_statistics.defjvp
def _statistics_jvp(
    spec: NormSpec,
    primals: tuple[jax.Array, jax.Array | None, Moments],
    tangents: tuple[jax.Array, ...],
) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, ...]]:
    x, mask, known = primals
    inputs = with_statistics(spec, NormInputs(x=x, mask=mask), known)
    found = tuple(_statistics_tangents(spec, inputs, tangents[0]))
    return tuple(map(required, (inputs.mean, inputs.variance, inputs.deviation))), found


def with_statistics(spec: NormSpec, inputs: NormInputs, known: Moments) -> NormInputs:
    """Adds x's own statistics, taken from `known`, with their derivatives of every order."""
    inputs = widened(spec, inputs)
    mean, variance, deviation = _statistics(spec, inputs.x, inputs.mask, known)
    return inputs._replace(mean=mean, variance=variance, deviation=deviation, count=known.count)


class _Affine(NamedTuple):
    x: jax.Array
    mask: jax.Array | None
    mean: jax.Array
    deviation: jax.Array
    gamma: jax.Array | None = None
    beta: jax.Array | None = None

    @property
    def scale(self) -> jax.Array:
        rstd = 1 / self.deviation
        return rstd if self.gamma is None else self.gamma * rstd


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _affine(spec: NormSpec, given: _Affine) -> jax.Array:
    mean, scale = (along_channels(spec, v, given.x) for v in (given.mean, given.scale))
    z = (given.x - mean) * scale
    return z if given.beta is None else z + along_channels(spec, given.beta, z)


@functools.partial(_affine.defjvp, symbolic_zeros=True)
def _affine_jvp(
    spec: NormSpec, primals: tuple[_Affine], tangents: tuple[_Affine]
) -> tuple[jax.Array, jax.Array]:
    (given,), x, moved = primals, primals[0].x, varied(*tangents)

    def by_channel(parameter: str, statistic: str) -> list[jax.Array]:
        # XLA would merge a parameter's sum over images with that over pixels, in a further pass.
        terms = [unfoldable(moved[parameter])] if parameter in moved else []
        terms += [-(given.scale * moved[statistic])] if statistic in moved else []
        return [jnp.broadcast_to(along_channels(spec, total(terms), x), x.shape)] if terms else []

    # Padding may hold NaN, so with a mask a cotangent of 0 wins over anything.
    multiply = jnp.multiply if given.mask is None else times
    terms = by_channel("beta", "mean")
    for slope in by_channel("gamma", "deviation"):
        standard = _affine(spec, given._replace(mean=anew(given.mean), gamma=None, beta=None))
        terms.append(multiply(parted(slope), standard))
    if "x" in moved:
        terms.append(multiply(moved["x"], along_channels(spec, given.scale, x)))
    return _affine(spec, given), total(terms)


def _relu_mask(spec: NormSpec, inputs: NormInputs) -> ReluMask:
    shape = spec.relu_mask_shape(inputs.x.shape, inputs.residual is not None)
    if shape is None:
        return None
    bits = passes(spec.activation, _before_activation(spec, inputs)).reshape(shape[0], 8 * shape[1])
    return jnp.packbits(bits, axis=1, bitorder="little")


def _before_activation(spec: NormSpec, inputs: NormInputs) -> jax.Array:
    statistics = required(inputs.mean), deviation_of(spec, inputs)
    z = _affine(spec, _Affine(inputs.x, inputs.mask, *statistics, inputs.gamma, inputs.beta))
    return z if inputs.residual is None else z + inputs.residual.astype(spec.real)


def _activated(spec: NormSpec, inputs: NormInputs) -> jax.Array:
    return activate(spec.activation, spec.negative_slope, _before_activation(spec, inputs))


_activated_in_parts = jax.custom_jvp(_activated, nondiff_argnums=(0,))
# The inputs whose gradients are sums, and the others.
_PARTS = (("gamma", "beta", "mean", "variance", "deviation"), ("x", "residual"))


@functools.partial(_activated_in_parts.defjvp, symbolic_zeros=True)
def _activated_in_parts_jvp(
    spec: NormSpec, primals: tuple[NormInputs], tangents: tuple[NormInputs]
) -> tuple[jax.Array, jax.Array]:
    """Each part gets a slope of its own. A GPU would store a shared one, in the wider type."""
    (inputs,), moved, terms = primals, varied(*tangents), []

    def function(inputs: NormInputs, part: dict[str, jax.Array]) -> jax.Array:
        return _activated(spec, inputs._replace(**part))

    for names in _PARTS:
        if part := {name: moved[name] for name in names if name in moved}:
            given = {name: getattr(inputs, name) for name in part}
            terms.append(jax.jvp(functools.partial(function, inputs), [given], [part])[1])
        inputs = inputs._replace(mean=again_on_gpu(required(inputs.mean)))
    return _activated(spec, *primals), total(terms)


def normalize(spec: NormSpec, inputs: NormInputs) -> tuple[jax.Array, ReluMask]:
    """The result for the statistics in `inputs`, and its ReLU mask."""
    is_costly = spec.activation not in ("identity", *PIECEWISE_LINEAR) and spec.dtype != spec.real
    y = (_activated_in_parts if is_costly else _activated)(spec, inputs)
    return y.astype(spec.dtype), _relu_mask(spec, inputs)


def repeated(inputs: NormInputs) -> NormInputs:
    """For a derivative, which normalises x again."""
    return inputs._replace(mean=anew(required(inputs.mean)))
