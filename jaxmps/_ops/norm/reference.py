"""The norms in plain JAX: their specification, and the source of higher derivatives."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from .spec import Gates, NormInputs, NormSpec, required
from .statistics import Moments


def widened(spec: NormSpec, inputs: NormInputs) -> NormInputs:
    """Converts x once for all its uses, so that its gradient is rounded once."""
    return inputs._replace(x=inputs.x.astype(spec.real))


def along_channels(spec: NormSpec, values: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.expand_dims(values, [axis for axis in range(x.ndim) if axis != spec.channel_axis])


def group_sum(spec: NormSpec, values: jax.Array, mask: jax.Array | None) -> jax.Array:
    """For each channel, the sum over its group's elements that the mask keeps."""
    if mask is not None:
        values = jnp.where(mask, values, 0)
    others = tuple(axis for axis in range(values.ndim) if axis != spec.channel_axis)
    sums = values.sum(others, dtype=values.dtype)
    if spec.group_size == 1:
        return sums
    groups = sums.reshape(sums.size // spec.group_size, spec.group_size)
    return jnp.repeat(groups.sum(1, dtype=sums.dtype), spec.group_size)


def averages_about(
    spec: NormSpec, inputs: NormInputs, centre: jax.Array, count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The sums of x - centre and of its square, over the count."""
    gap = inputs.x - along_channels(spec, centre, inputs.x)
    if inputs.mask is not None:
        gap = jnp.where(inputs.mask, gap, 0)
    divisor = jnp.maximum(count, 1).astype(spec.real)
    return group_sum(spec, gap, None) / divisor, group_sum(spec, gap * gap, None) / divisor


def moments(spec: NormSpec, inputs: NormInputs) -> Moments:
    count = group_sum(spec, jnp.ones(inputs.x.shape, spec.count_dtype), inputs.mask)
    # A second pass corrects the first one's rounding, so that a constant is its own mean.
    rough, _ = averages_about(spec, inputs, jnp.zeros(count.shape, spec.real), count)
    rough = lax.stop_gradient(rough)
    mean = rough + averages_about(spec, inputs, rough, count)[0]
    return Moments(mean, averages_about(spec, inputs, mean, count)[1], count)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def known_moments(spec: NormSpec, inputs: NormInputs, known: Moments) -> tuple[jax.Array, ...]:
    """The mean and variance of x, taken from `known`, with their derivatives of every order."""
    return known.mean, known.variance


@known_moments.defjvp
def _known_moments_jvp(
    spec: NormSpec, primals: tuple[NormInputs, Moments], tangents: tuple[NormInputs, Moments]
) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, ...]]:
    inputs, known = primals
    mean, variance = known_moments(spec, inputs, known)

    def averages(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return averages_about(spec, inputs._replace(x=x), mean, known.count)

    return (mean, variance), jax.jvp(averages, (inputs.x,), (tangents[0].x,))[1]


def _activate(spec: NormSpec, z: jax.Array) -> jax.Array:
    if spec.activation == "leaky_relu":
        return jax.nn.leaky_relu(z, spec.leak)
    return z if spec.activation == "identity" else getattr(jax.nn, spec.activation)(z)


def _preactivate(spec: NormSpec, inputs: NormInputs) -> jax.Array:
    x = inputs.x
    gamma, beta, mean, variance = map(
        required, (inputs.gamma, inputs.beta, inputs.mean, inputs.variance)
    )
    scale = gamma * _reciprocal_root(variance + spec.epsilon)
    mean, scale, beta = (along_channels(spec, v, x) for v in (mean, scale, beta))
    z = (x - mean) * scale + beta
    return z if inputs.residual is None else z + inputs.residual.astype(spec.real)


@jax.custom_jvp
def _reciprocal_root(value: jax.Array) -> jax.Array:
    return lax.rsqrt(value)


@_reciprocal_root.defjvp
def _reciprocal_root_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # One factor at a time: with a tiny epsilon the cube is infinite, and would turn 0 into NaN.
    root = _reciprocal_root(primals[0])
    return root, -0.5 * root * (root * (root * tangents[0]))


def _gates(spec: NormSpec, inputs: NormInputs, z: jax.Array) -> Gates:
    shape = spec.gates_shape(inputs.x.shape, inputs.residual is not None)
    if shape is None:
        return None
    passes = {"relu": z > 0, "relu6": (z > 0) & (z < 6), "leaky_relu": z >= 0}[spec.activation]
    return jnp.packbits(passes.reshape(shape[0], 8 * shape[1]), axis=1, bitorder="little")


def normalize(spec: NormSpec, inputs: NormInputs) -> tuple[jax.Array, Gates]:
    """The result for the statistics in `inputs`, and its gates."""
    z = _preactivate(spec, inputs)
    y = _activate(spec, z)
    if inputs.mask is not None:
        # Padding that is not finite stays so, but off the path of derivatives: 0 * NaN is NaN.
        usable = inputs.mask | jnp.isfinite(z * z * z if spec.activation == "gelu" else z)
        centre = lax.stop_gradient(along_channels(spec, required(inputs.mean), z))
        harmless = inputs._replace(
            x=jnp.where(usable, inputs.x, centre),
            residual=None if inputs.residual is None else jnp.where(usable, inputs.residual, 0),
        )
        y = jnp.where(usable, _activate(spec, _preactivate(spec, harmless)), lax.stop_gradient(y))
    return y.astype(spec.dtype), _gates(spec, inputs, z)


def measure_and_normalize(spec: NormSpec, inputs: NormInputs) -> tuple[jax.Array, Moments, Gates]:
    """The result for x's own statistics, those statistics, and the gates."""
    inputs = widened(spec, inputs)
    own = moments(spec, inputs)
    y, gates = normalize(spec, inputs.with_moments(own))
    return y, own, gates
