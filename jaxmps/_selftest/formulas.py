"""The layers as flax and optax compute them, to be timed where those may not be installed."""

import jax
import jax.numpy as jnp

_EPSILON = 1e-5


def _normalize(
    x: jax.Array, mean: jax.Array, variance: jax.Array, gamma: jax.Array, beta: jax.Array
) -> jax.Array:
    return (x - mean) * (jax.lax.rsqrt(variance + _EPSILON) * gamma) + beta


def _statistics(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    mean, square = (values.mean(axes, keepdims=True) for values in (x, x * x))
    return mean, jnp.maximum(0, square - mean * mean)


def _along(axis: int, x: jax.Array, *vectors: jax.Array) -> list[jax.Array]:
    others = [other for other in range(x.ndim) if other != axis % x.ndim]
    return [jnp.expand_dims(vector, others).astype("float32") for vector in vectors]


def norm(
    x: jax.Array, gamma: jax.Array, beta: jax.Array, *, axes: tuple[int, ...], axis: int = -1
) -> jax.Array:
    """With statistics over `axes`, and parameters along `axis`."""
    wide = x.astype("float32")
    return _normalize(wide, *_statistics(wide, axes), *_along(axis, x, gamma, beta)).astype(x.dtype)


def frozen_norm(x: jax.Array, *vectors: jax.Array) -> jax.Array:
    gamma, beta, mean, variance = _along(-1, x, *vectors)
    return _normalize(x, mean, variance, gamma, beta)


def group_norm(x: jax.Array, gamma: jax.Array, beta: jax.Array, *, groups: int) -> jax.Array:
    size = x.shape[-1] // groups
    of_groups = _statistics(x.reshape(*x.shape[:-1], groups, size), (1, 2, 4))
    mean, variance = (jnp.repeat(statistic[..., 0], size, -1) for statistic in of_groups)
    return _normalize(x, mean, variance, *_along(-1, x, gamma, beta))


def rms_norm(x: jax.Array, gamma: jax.Array) -> jax.Array:
    (gamma,) = _along(-1, x, gamma)
    return x * (jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + _EPSILON) * gamma)


def cross_entropy(logits: jax.Array, labels: jax.Array, axis: int = -1) -> jax.Array:
    if labels.ndim == logits.ndim:
        return -(labels * jax.nn.log_softmax(logits, axis)).sum(axis).mean()
    chosen = jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]
    return (jax.nn.logsumexp(logits, 1) - chosen).mean()
