"""The norms in plain JAX: their specification, and the source of higher derivatives.

First derivatives are factored as in the kernels, so that the two have the same range, and agree at
infinities and NaN.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ..._jax.pointwise import parted, times, total
from ..activation import activate, passes
from .spec import Gates, NormInputs, NormSpec, required
from .statistics import Moments, finite_or_nan

# Its square is more than any count.
_HEADROOM = 2.0**17


def widened(spec: NormSpec, inputs: NormInputs) -> NormInputs:
    """Converts x once for all its uses, so that its gradient is rounded once."""
    return inputs._replace(x=inputs.x.astype(spec.real))


def along_channels(spec: NormSpec, values: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.expand_dims(values, [axis for axis in range(x.ndim) if axis != spec.channel_axis])


def pooled(spec: NormSpec, values: jax.Array) -> jax.Array:
    """For each channel, the sum over the channels of its group."""
    if spec.group_size == 1:
        return values
    groups = values.reshape(values.size // spec.group_size, spec.group_size)
    return jnp.repeat(groups.sum(1, dtype=values.dtype), spec.group_size)


def _kept(inputs: NormInputs, values: jax.Array) -> jax.Array:
    return values if inputs.mask is None else jnp.where(inputs.mask, values, 0)


def _sum(spec: NormSpec, values: jax.Array) -> jax.Array:
    others = tuple(axis for axis in range(values.ndim) if axis != spec.channel_axis)
    return pooled(spec, values.sum(others, dtype=values.dtype))


def _divisor(spec: NormSpec, count: jax.Array) -> jax.Array:
    return jnp.maximum(count, 1).astype(spec.real)


def _gap(spec: NormSpec, inputs: NormInputs, centre: jax.Array) -> jax.Array:
    return _kept(inputs, inputs.x - along_channels(spec, centre, inputs.x))


def measure(spec: NormSpec, inputs: NormInputs) -> Moments:
    """Without derivatives: `with_statistics` adds those."""
    inputs = NormInputs(x=lax.stop_gradient(inputs.x).astype(spec.real), mask=inputs.mask)
    count = _sum(spec, _kept(inputs, jnp.ones(inputs.x.shape, spec.count_dtype)))
    divisor = _divisor(spec, count)
    # A second pass corrects the first one's rounding, so that a constant is its own mean.
    rough = _sum(spec, _kept(inputs, inputs.x * along_channels(spec, 1 / divisor, inputs.x)))
    gap = _gap(spec, inputs, rough)
    mean = rough + _sum(spec, gap) / divisor
    # Where the squares could add up to more than a float holds, they are taken on a smaller scale.
    is_large = _sum(spec, jnp.abs(gap)) > jnp.finfo(spec.real).max ** 0.5 / 2
    unit = jnp.where(is_large, _HEADROOM, 1).astype(spec.real)
    gap = _gap(spec, inputs, mean) * along_channels(spec, 1 / unit, inputs.x)
    variance = _sum(spec, gap * gap) / divisor * (unit * unit)
    return Moments(finite_or_nan(mean), finite_or_nan(variance), count)


def deviation_of(spec: NormSpec, inputs: NormInputs) -> jax.Array:
    if inputs.deviation is not None:
        return inputs.deviation
    return jnp.sqrt(required(inputs.variance) + spec.epsilon)


def shares(spec: NormSpec, inputs: NormInputs) -> tuple[jax.Array, ...]:
    """Averages with the derivatives by x that the mean, the variance and the deviation have."""
    mean, divisor = required(inputs.mean), _divisor(spec, required(inputs.count))
    gap = _gap(spec, inputs, mean)
    standard = _affine(spec, _Affine(inputs.x, inputs.mask, mean, deviation_of(spec, inputs)))
    terms = gap, gap * gap, gap * _kept(inputs, standard) / 2
    return tuple(_sum(spec, term) / divisor for term in terms)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _statistics(
    spec: NormSpec, x: jax.Array, mask: jax.Array | None, known: Moments
) -> tuple[jax.Array, ...]:
    return known.mean, known.variance, jnp.sqrt(known.variance + spec.epsilon)


@_statistics.defjvp
def _statistics_jvp(
    spec: NormSpec,
    primals: tuple[jax.Array, jax.Array | None, Moments],
    tangents: tuple[jax.Array, ...],
) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, ...]]:
    x, mask, known = primals
    inputs = with_statistics(spec, NormInputs(x=x, mask=mask), known)
    _, found = jax.jvp(lambda x: shares(spec, inputs._replace(x=x)), (x,), tangents[:1])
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
        reciprocal = 1 / self.deviation
        return reciprocal if self.gamma is None else self.gamma * reciprocal


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _affine(spec: NormSpec, given: _Affine) -> jax.Array:
    mean, scale = (along_channels(spec, v, given.x) for v in (given.mean, given.scale))
    z = (given.x - mean) * scale
    return z if given.beta is None else z + along_channels(spec, given.beta, z)


@functools.partial(_affine.defjvp, symbolic_zeros=True)
def _affine_jvp(
    spec: NormSpec, primals: tuple[_Affine], tangents: tuple[_Affine]
) -> tuple[jax.Array, jax.Array]:
    (given,), x = primals, primals[0].x
    varied = {
        name: tangent
        for name, tangent in tangents[0]._asdict().items()
        if not isinstance(tangent, SymbolicZero | None)
    }

    def by_channel(parameter: str, statistic: str) -> list[jax.Array]:
        terms = [varied[parameter]] if parameter in varied else []
        terms += [-(given.scale * varied[statistic])] if statistic in varied else []
        return [jnp.broadcast_to(along_channels(spec, total(terms), x), x.shape)] if terms else []

    # Padding may hold NaN, so with a mask a cotangent of 0 wins over anything.
    multiply = jnp.multiply if given.mask is None else times
    terms = by_channel("beta", "mean")
    for slope in by_channel("gamma", "deviation"):
        standard = _affine(spec, given._replace(gamma=None, beta=None))
        terms.append(multiply(parted(slope, standard), standard))
    if "x" in varied:
        terms.append(multiply(varied["x"], along_channels(spec, given.scale, x)))
    return _affine(spec, given), total(terms)


def _gates(spec: NormSpec, inputs: NormInputs, z: jax.Array) -> Gates:
    shape = spec.gates_shape(inputs.x.shape, inputs.residual is not None)
    if shape is None:
        return None
    bits = passes(spec.activation, z).reshape(shape[0], 8 * shape[1])
    return jnp.packbits(bits, axis=1, bitorder="little")


def normalize(spec: NormSpec, inputs: NormInputs) -> tuple[jax.Array, Gates]:
    """The result for the statistics in `inputs`, and its gates."""
    statistics = required(inputs.mean), deviation_of(spec, inputs)
    z = _affine(spec, _Affine(inputs.x, inputs.mask, *statistics, inputs.gamma, inputs.beta))
    z = z if inputs.residual is None else z + inputs.residual.astype(spec.real)
    return activate(spec.activation, spec.leak, z).astype(spec.dtype), _gates(spec, inputs, z)
