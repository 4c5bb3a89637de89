"""The layers as flax and optax compute them, to be timed where those may not be installed."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

UsualFormula = Callable[..., jax.Array]

_EPSILON = 1e-5


def _norm(
    axes: Sequence[int] | None,
    x: jax.Array,
    gamma: jax.Array,
    beta: jax.Array | None = None,
    mean: jax.Array | None = None,
    variance: jax.Array | None = None,
    channel_axis: int = -1,
    num_groups: int = 0,
    activation: str = "identity",
) -> jax.Array:
    """Statistics are over `axes`, or with None over each plane. Without beta, it is RMS norm."""
    others = [axis for axis in range(x.ndim) if axis != channel_axis % x.ndim]

    def along_channels(vector: jax.Array) -> jax.Array:
        return jnp.expand_dims(vector, others).astype("float32")

    def average(values: jax.Array) -> jax.Array:
        means = values.mean(axes or others[1:], keepdims=True)
        if not num_groups:
            return means
        of_groups = means.reshape(*means.shape[:-1], num_groups, -1).mean(-1)
        return jnp.repeat(of_groups, x.shape[-1] // num_groups, -1)

    wide = x.astype("float32")
    if beta is None:
        return wide * (jax.lax.rsqrt(average(wide * wide) + _EPSILON) * along_channels(gamma))
    mean = average(wide) if mean is None else along_channels(mean)
    if variance is None:
        variance = jnp.maximum(0, average(wide * wide) - mean * mean)
    else:
        variance = along_channels(variance)
    y = (wide - mean) * (jax.lax.rsqrt(variance + _EPSILON) * along_channels(gamma))
    return getattr(jax.nn, activation)((y + along_channels(beta)).astype(x.dtype))


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    chosen = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return (jax.nn.logsumexp(logits, -1) - chosen).mean()


def _dense_cross_entropy(
    predictions: jax.Array, labels: jax.Array, kind: str, channel_axis: int = -1
) -> jax.Array:
    return -(labels * jax.nn.log_softmax(predictions, channel_axis)).sum(channel_axis).mean()


# The keys name entries of the catalogue, and each formula takes its entry's arguments.
USUAL: dict[str, UsualFormula] = {
    **dict.fromkeys(["batch_norm", "batch_norm_inference"], functools.partial(_norm, (0, 1, 2))),
    **dict.fromkeys(["instance_norm", "group_norm"], functools.partial(_norm, None)),
    **dict.fromkeys(["layer_norm", "rms_norm"], functools.partial(_norm, (-1,))),
    "cross_entropy": _cross_entropy,
    "softmax_cross_entropy": _dense_cross_entropy,
}
