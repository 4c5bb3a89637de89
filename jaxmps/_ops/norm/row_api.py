"""The public row norms."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from ..._backends.choice import Request
from ..._checks import Checker
from ..._jax.arrays import required
from ..._jax.derivatives import apply
from ..._jax.sharding import sharded_like
from ..activation import Activation
from ..axes import Folding
from . import row_reference as reference
from .moments import Across
from .row_operation import RowNorm
from .row_spec import RowInputs, RowNormSpec, RowOutputs, parse, row_axes


class _Row(NamedTuple):
    """The keywords of all four functions."""

    axis: int | Sequence[int]
    epsilon: float
    gamma_offset: float
    activation: Activation
    mask: ArrayLike | None
    dtype: DTypeLike | None
    backend: str | None


def normalize_along(
    spec: RowNormSpec,
    axes: tuple[int, ...],
    backend: Request,
    inputs: RowInputs,
    across: Across = None,
) -> RowOutputs:
    """For parsed arguments, and any axes. With `across`, it runs as plain JAX."""
    rows = Folding.of(inputs.x, axes, inputs.x.ndim - len(axes))

    def whole(parameter: jax.Array | None) -> jax.Array | None:
        if parameter is None:
            return None
        return jnp.broadcast_to(parameter, (*parameter.shape[:-1], rows.size))

    inputs = jax.tree.map(rows.fold, inputs)
    inputs = inputs._replace(gamma=whole(inputs.gamma), beta=whole(inputs.beta))
    if across:
        inputs = sharded_like(inputs, inputs.x)
        statistics = reference.measure(spec, inputs, across)
        return jax.tree.map(rows.unfold, reference.normalize(spec, inputs, statistics, across))
    return jax.tree.map(rows.unfold, apply(RowNorm(spec), inputs, backend))


row_norm = jax.jit(normalize_along, static_argnums=(0, 1, 2))


def _normalize(
    check: Checker,
    centred: bool,
    x: ArrayLike,
    branch: jax.Array | None,
    gamma: ArrayLike | None,
    beta: ArrayLike | None,
    row: _Row,
) -> RowOutputs:
    x = check.floating("x", x)
    axes = row_axes(check, row.axis, x.shape)
    spec, inputs = parse(
        check,
        x,
        branch,
        gamma,
        beta,
        axes,
        centred=centred,
        epsilon=row.epsilon,
        activation=row.activation,
        mask=row.mask,
        dtype=row.dtype,
    )
    offset = check.number("gamma_offset", row.gamma_offset)
    if offset and inputs.gamma is not None:
        inputs = inputs._replace(gamma=inputs.gamma + offset)
    return row_norm(spec, axes, check.backend(row.backend), inputs)


def layer_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
    gamma_offset: float = 0.0,
    activation: Activation = None,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> jax.Array:
    """Normalises each row, such as a token's features, by its own mean and variance.

    `y = activation((gamma + gamma_offset) * (x - mean) / sqrt(variance + epsilon) + beta)`

    Args:
        x: One or more axes.
        gamma: Broadcasts to x, as do (D,), (heads, D) and (B, 1, D). A vector goes along `axis`.
            With None the scale is 1, whatever the offset.
        beta: Likewise; by default 0.
        axis: The axis of a row, or several adjacent ones. Any but the last cost a transposition.
        epsilon: Added to the variance, inside the root. flax's layers default to 1e-6.
        gamma_offset: Added to gamma in at least float32; 1 for a model that scales by 1 + gamma.
        activation: As in `batch_norm`.
        mask: Broadcasts to x. False leaves an element out of the statistics, whatever it holds;
            it is still normalised, as in flax.
        dtype: Of the result; by default x's.
        backend: One of `jaxmps.backends()`; by default JAXMPS_BACKEND, or else the best here.
    """
    row = _Row(axis, epsilon, gamma_offset, activation, mask, dtype, backend)
    check = Checker("layer_norm")
    return _normalize(check, True, x, None, gamma, beta, row).y


def rms_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
    gamma_offset: float = 0.0,
    activation: Activation = None,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> jax.Array:
    """Divides each row by its root mean square. The arguments are those of `layer_norm`.

    `y = activation((gamma + gamma_offset) * x / sqrt(mean(x**2) + epsilon) + beta)`
    """
    row = _Row(axis, epsilon, gamma_offset, activation, mask, dtype, backend)
    check = Checker("rms_norm")
    return _normalize(check, False, x, None, gamma, beta, row).y


def add_layer_norm(
    x: ArrayLike,
    branch: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
    gamma_offset: float = 0.0,
    activation: Activation = None,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`total = x + branch`, then `layer_norm(total)`, in one pass over memory.

    `branch` has x's shape. The norm sees the total as rounded to its type, so the results are those
    of the two separate steps.

    Returns:
        `y` and `total`. The total has the promoted type of x and branch, and by default so has y.
    """
    row = _Row(axis, epsilon, gamma_offset, activation, mask, dtype, backend)
    check = Checker("add_layer_norm")
    y, total = _normalize(check, True, x, check.floating("branch", branch), gamma, beta, row)
    return y, required(total)


def add_rms_norm(
    x: ArrayLike,
    branch: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
    gamma_offset: float = 0.0,
    activation: Activation = None,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`total = x + branch`, then `rms_norm(total)`. It returns both, as `add_layer_norm` does."""
    row = _Row(axis, epsilon, gamma_offset, activation, mask, dtype, backend)
    check = Checker("add_rms_norm")
    y, total = _normalize(check, False, x, check.floating("branch", branch), gamma, beta, row)
    return y, required(total)
