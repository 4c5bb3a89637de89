"""The channel norms in plain JAX: their specification, and the source of higher derivatives."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.arrays import required
from ..activation import has_unit_slope
from .affine import Affine, Statistics, affine, own_statistics, statistics_tangents
from .moments import Moments, StatisticAxes, measure_variance, standard_deviation
from .spec import NormInputs, NormSpec, ReluMask


def widened(spec: NormSpec, inputs: NormInputs) -> NormInputs:
    """Converts x to the compute dtype once for all uses, so that its gradient is rounded once."""
    return inputs._replace(x=inputs.x.astype(spec.real))


def _statistic_axes(spec: NormSpec, x: jax.Array) -> StatisticAxes:
    return StatisticAxes(tuple(i for i in range(x.ndim) if i != spec.channel_axis), spec.group_size)


def along_channels(spec: NormSpec, vector: jax.Array, x: jax.Array) -> jax.Array:
    """Reshapes a per-channel vector so that it broadcasts to x."""
    return jnp.expand_dims(vector, _statistic_axes(spec, x).axes)


def measure(spec: NormSpec, inputs: NormInputs) -> Moments:
    """The results have no derivatives until `with_statistics` attaches them."""
    x, over = lax.stop_gradient(inputs.x).astype(spec.real), _statistic_axes(spec, inputs.x)
    count = over.count(x, inputs.mask, spec.count_dtype)
    found = measure_variance(over, x, inputs.mask, count)
    counts = jnp.broadcast_to(count, found.mean.shape)
    return Moments(found.mean.ravel(), found.stored_variance.ravel(), counts.ravel())


def deviation_of(spec: NormSpec, inputs: NormInputs) -> jax.Array:
    if inputs.deviation is not None:
        return inputs.deviation
    return standard_deviation(required(inputs.variance), spec.variance_options)


def _affine_of(spec: NormSpec, inputs: NormInputs) -> Affine:
    vectors = inputs.mean, deviation_of(spec, inputs), inputs.gamma, inputs.beta
    ranked = jax.tree.map(lambda vector: along_channels(spec, vector, inputs.x), vectors)
    return Affine(_statistic_axes(spec, inputs.x), inputs.x, inputs.mask, *ranked)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def shares(spec: NormSpec, inputs: NormInputs) -> list[jax.Array]:
    """Returns zeros, whose tangents are x's share of those of the mean, variance and deviation."""
    return [jnp.zeros_like(required(inputs.mean))] * 3


@shares.defjvp
def _shares_jvp(
    spec: NormSpec, primals: tuple[NormInputs], tangents: tuple[NormInputs]
) -> tuple[list[jax.Array], list[jax.Array]]:
    (inputs,), dx = primals, tangents[0].x
    count = along_channels(spec, required(inputs.count), dx)
    found = statistics_tangents(_affine_of(spec, inputs), count, dx, has_variance=True)
    return shares(spec, inputs), [required(tangent).ravel() for tangent in found]


def with_statistics(spec: NormSpec, inputs: NormInputs, known: Moments) -> NormInputs:
    """Adds the `known` statistics of x to the inputs, with their derivatives of every order."""
    inputs = widened(spec, inputs)
    x, deviation = inputs.x, standard_deviation(known.variance, spec.variance_options)
    *statistics, count = (along_channels(spec, v, x) for v in (*known[:2], deviation, known.count))
    found = own_statistics(_statistic_axes(spec, x), x, inputs.mask, count, Statistics(*statistics))
    return inputs._replace(**jax.tree.map(jnp.ravel, found)._asdict(), count=known.count)


def plus_residual(spec: NormSpec, inputs: NormInputs, z: jax.Array) -> jax.Array:
    return z if inputs.residual is None else z + inputs.residual.astype(spec.real)


def normalize(spec: NormSpec, inputs: NormInputs, uses: int = 0) -> tuple[jax.Array, ReluMask]:
    """Normalises by the statistics in `inputs`. For `uses`, see `Affine.recomputed`."""
    z = plus_residual(spec, inputs, affine(_affine_of(spec, inputs).recomputed(uses)))
    y = spec.activated(z)
    shape = spec.relu_mask_shape(z.shape, inputs.residual is not None)
    if shape is None:
        return y, None
    bits = has_unit_slope(spec.activation, z).reshape(shape[0], 8 * shape[1])
    return y, jnp.packbits(bits, axis=1, bitorder="little")
