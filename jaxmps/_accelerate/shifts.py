"""Norms of x plus a bias, or an embedding for each image, that never form the sum."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from .._ops.norm import channel_api as norms
from .._ops.norm.moments import Moments

_Results = jax.Array | tuple[jax.Array, Moments]


def of_shifted(
    norm: Callable[..., _Results],
    shifts: Sequence[jax.Array],
    arrays: Mapping[str, jax.Array],
    options: Mapping[str, object],
) -> _Results:
    """`norm(**options)`, with the shifts added to x. The arrays are options, and have x's rank."""
    real = jnp.result_type("float32", arrays["x"].dtype, *(term.dtype for term in shifts))
    shift = sum((term.astype(real) for term in shifts[1:]), shifts[0].astype(real))
    if "num_groups" in options:
        return norms.shifted_group_norm(shift=shift, **options)  # type: ignore[arg-type]
    if "mean" in arrays:
        return norm(**{**options, "mean": arrays["mean"] - shift})
    # Each channel's own mean takes the shift away again, unless it is not finite.
    zero_or_nan = lax.stop_gradient(lax.sub(shift, shift))
    results = norm(**{**options, "beta": arrays.get("beta", 0) + zero_or_nan})
    if not isinstance(results, tuple):
        return results
    y, (mean, variance, count) = results
    return y, Moments(mean + shift.ravel(), variance + zero_or_nan.ravel(), count)
