"""The row norms by jax-mps's own fused calls, for its device when that cannot run our kernels."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from ..._backends.mps import plugin_call

# Beside rows this large epsilon is lost, and the cube of their size, which MLX's backward pass
# divides by, still fits in float32.
_LARGEST = 2.0**28


def _call(
    name: str, epsilon: float, results: tuple[jax.Array, ...], *operands: jax.Array
) -> tuple[jax.Array, ...]:
    types = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in results]
    return tuple(plugin_call(name, {"eps": epsilon}, types, *operands))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fused(name: str, epsilon: float, *operands: jax.Array) -> jax.Array:
    return _call(name, epsilon, operands[:1], *operands)[0]


_fused.defvjp(
    lambda name, epsilon, *operands: (_fused(name, epsilon, *operands), operands),
    lambda name, epsilon, operands, dy: _call(f"{name}_bwd", epsilon, operands, *operands, dy),
)


def _conditioned(x: jax.Array, centred: bool) -> jax.Array:
    """Rows with the same norm, that the plugin's calls get right.

    Those give zeros where a sum of squares overflows, and round the mean of a constant row.
    A row of ordinary size that has both signs is left exactly as it is.
    """
    fixed = lax.stop_gradient(x)
    least, most = fixed.min(-1, keepdims=True), fixed.max(-1, keepdims=True)
    pivot = jnp.clip(0, least, most) if centred else 0
    size = jnp.maximum(most - pivot, pivot - least)
    return (x - pivot) * (_LARGEST / jnp.maximum(size, _LARGEST))


def fused_norm(
    x: jax.Array, gamma: jax.Array | None, beta: jax.Array | None, centred: bool, epsilon: float
) -> jax.Array:
    """All are float32: the calls would sum a 16-bit parameter's gradient in its own type."""

    def is_one_row(parameter: jax.Array) -> bool:
        return parameter.size == x.shape[-1]

    x = _conditioned(x, centred)
    weight, bias = jnp.ones(x.shape[-1], x.dtype), jnp.zeros(x.shape[-1], x.dtype)
    if gamma is not None and is_one_row(gamma):
        weight, gamma = gamma.ravel(), None
    if beta is not None and is_one_row(beta) and centred and gamma is None:
        bias, beta = beta.ravel(), None
    if centred:
        z = _fused("layer_norm", epsilon, x, weight, bias)
    else:
        z = _fused("rms_norm", epsilon, x, weight)
    z = z if gamma is None else z * gamma
    return z if beta is None else z + beta
