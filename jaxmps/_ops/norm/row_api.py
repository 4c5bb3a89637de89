"""The public layer and RMS norm."""

from collections.abc import Sequence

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
from .spec import RowInputs, RowKeywords, RowNormSpec, RowOutputs, parse_rows


def normalize_along(
    spec: RowNormSpec,
    axes: tuple[int, ...],
    backend: Request,
    inputs: RowInputs,
    across: Across = None,
) -> RowOutputs:
    """Moves `axes` to the end, and normalises. Rows that span named axes run as plain JAX."""
    rows = Folding.of(inputs.x, axes, inputs.x.ndim - len(axes))
    inputs = jax.tree.map(rows.fold, inputs)
    gamma, beta = jax.tree.map(
        lambda array: jnp.broadcast_to(array, (*array.shape[:-1], rows.size)),
        (inputs.gamma, inputs.beta),
    )
    inputs = inputs._replace(gamma=gamma, beta=beta)
    if across:
        inputs = sharded_like(inputs, inputs.x)
        statistics = reference.measure(spec, inputs, across)
        return jax.tree.map(rows.unfold, reference.normalize(spec, inputs, statistics, across))
    return jax.tree.map(rows.unfold, apply(RowNorm(spec), inputs, backend))


row_norm = jax.jit(normalize_along, static_argnums=(0, 1, 2))


def _normalize(
    name: str,
    x: ArrayLike,
    axis: int | Sequence[int],
    keywords: RowKeywords,
    **others: ArrayLike | None,
) -> RowOutputs:
    """The body of the public function `name`."""
    check = Checker(name)
    x = check.floating("x", x)
    if not x.shape:
        raise check.value_error("x must have at least 1 axis; got a scalar")
    given = axis if isinstance(axis, tuple | list | range) else (axis,)
    axes = tuple(sorted(check.axis("axis", one, x.shape) for one in given))
    if not axes or axes != tuple(range(axes[0], axes[0] + len(axes))):
        raise check.value_error(
            f"axis must be one axis or several adjacent ones; got {axis} for x of shape {x.shape}"
        )
    spec, inputs = parse_rows(check, name.endswith("layer_norm"), x, others, axes, keywords)
    return row_norm(spec, axes, check.backend(keywords.backend), inputs)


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
        dtype: The result's dtype; by default x's.
        backend: One of `jaxmps.backends()`; by default JAXMPS_BACKEND, or else the best here.
    """
    options = RowKeywords(epsilon, gamma_offset, activation, mask, dtype, backend)
    return _normalize("layer_norm", x, axis, options, gamma=gamma, beta=beta).y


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
    options = RowKeywords(epsilon, gamma_offset, activation, mask, dtype, backend)
    return _normalize("rms_norm", x, axis, options, gamma=gamma, beta=beta).y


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

    `branch` has x's shape. The total is rounded to its dtype before it is normalised, so the
    results equal those of the two separate steps.

    Returns:
        `y` and `total`. The total has the promoted type of x and branch, and by default so has y.
    """
    options = RowKeywords(epsilon, gamma_offset, activation, mask, dtype, backend)
    y, total = _normalize("add_layer_norm", x, axis, options, branch=branch, gamma=gamma, beta=beta)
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
    options = RowKeywords(epsilon, gamma_offset, activation, mask, dtype, backend)
    y, total = _normalize("add_rms_norm", x, axis, options, branch=branch, gamma=gamma, beta=beta)
    return y, required(total)
