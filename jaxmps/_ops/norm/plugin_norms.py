"""Norms by jax-mps's own fused calls, for a plugin that cannot run our kernels."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ..._backends.mps import plugin_call

# Larger rows are scaled down to this magnitude. Epsilon is negligible beside it, and its cube,
# which MLX's backward pass divides by, still fits in float32.
_LARGEST = 2.0**28


def _plugin_call(
    name: str, epsilon: float, results: tuple[jax.Array, ...], *operands: jax.Array
) -> tuple[jax.Array, ...]:
    types = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in results]
    return tuple(plugin_call(name, {"eps": epsilon}, types, *operands))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def plugin_norm(name: str, epsilon: float, *operands: jax.Array) -> jax.Array:
    return _plugin_call(name, epsilon, operands[:1], *operands)[0]


plugin_norm.defvjp(
    lambda name, epsilon, *operands: (plugin_norm(name, epsilon, *operands), operands),
    lambda name, epsilon, operands, dy: _plugin_call(
        f"{name}_bwd", epsilon, operands, *operands, dy
    ),
)


def _conditioned(x: jax.Array, stored: jax.Array, centred: bool) -> jax.Array:
    """Shifts and scales the rows, which leaves their normalised values as they were.

    jax-mps's calls give zeros if a sum of squares overflows, and round the mean of a constant row.
    A row of ordinary size that has both signs is left exactly as it is.
    """
    fixed = lax.stop_gradient(stored)
    least, most = (
        reduce(fixed, -1, keepdims=True).astype(x.dtype) for reduce in (jnp.min, jnp.max)
    )
    pivot = jnp.clip(0, least, most) if centred else 0
    size = jnp.maximum(most - pivot, pivot - least)
    return (x - pivot) * (_LARGEST / jnp.maximum(size, _LARGEST))


def fused_norm(
    x: jax.Array,
    stored: jax.Array,
    gamma: jax.Array | None,
    beta: jax.Array | None,
    centred: bool,
    epsilon: float,
) -> jax.Array:
    """Takes float32 arrays, since the calls would sum a 16-bit parameter's gradient in 16 bits.

    `stored` is x before it was widened. MLX would store the wider x if a reduction read that.
    """

    def is_one_row(parameter: jax.Array) -> bool:
        return parameter.size == x.shape[-1]

    x = _conditioned(x, stored, centred)
    weight, bias = jnp.ones(x.shape[-1], x.dtype), jnp.zeros(x.shape[-1], x.dtype)
    if gamma is not None and is_one_row(gamma):
        weight, gamma = gamma.ravel(), None
    if beta is not None and is_one_row(beta) and centred and gamma is None:
        bias, beta = beta.ravel(), None
    if centred:
        z = plugin_norm("layer_norm", epsilon, x, weight, bias)
    else:
        z = plugin_norm("rms_norm", epsilon, x, weight)
    z = z if gamma is None else z * gamma
    return z if beta is None else z + beta


def standardised(stored: jax.Array, epsilon: float) -> jax.Array:
    """A layer norm in float32 with no gamma or beta. It works under vmap, but has no derivative."""

    @jax.custom_batching.custom_vmap
    def norm(rows: jax.Array) -> jax.Array:
        return fused_norm(rows.astype("float32"), rows, None, None, True, epsilon)

    @norm.def_vmap
    def with_more_rows(
        size: int, mapped: Sequence[bool], rows: jax.Array
    ) -> tuple[jax.Array, bool]:
        return norm(rows), mapped[0]

    return norm(stored)
