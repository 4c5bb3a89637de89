"""The row norms in plain JAX: their specification, and the source of higher derivatives."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.workarounds import simplification_barrier
from ..activation import activate
from .affine import Affine, Statistics, affine, own_statistics
from .moments import Across, StatisticAxes, measure_variance
from .row_spec import RowInputs, RowNormSpec, RowOutputs, RowStatistics


def total_of(inputs: RowInputs) -> jax.Array:
    if inputs.branch is None:
        return inputs.x
    with jax.numpy_dtype_promotion("standard"):
        exact = inputs.x + inputs.branch
    # XLA may otherwise skip a rounding that is followed by a widening.
    info = jnp.finfo(exact.dtype)
    is_bfloat = exact.dtype == jnp.bfloat16
    return (
        lax.reduce_precision(exact, info.nexp, info.nmant)
        if is_bfloat
        else simplification_barrier(exact)
    )


def measure(spec: RowNormSpec, inputs: RowInputs, across: Across = None) -> RowStatistics:
    """Without derivatives: `normalize` adds those."""
    x, mask = lax.stop_gradient(total_of(inputs)).astype(spec.real), inputs.mask
    over = StatisticAxes((-1,), across=across)
    count = over.count(x, mask, "int32").astype(x.dtype)
    found = measure_variance(over, x, mask, count, spec.centred)
    mean, rstd = found.mean if spec.centred else None, found.rstd(spec.epsilon)
    kept = RowStatistics(mean, rstd, None if mask is None else count)
    return jax.tree.map(lambda column: column[..., 0], kept)


def finish(
    spec: RowNormSpec, inputs: RowInputs, normalized: Callable[[jax.Array], jax.Array]
) -> RowOutputs:
    # Converted once for both uses, so that its gradient is rounded once.
    stored = total_of(inputs)
    x = stored.astype(spec.real)
    y = activate(spec.activation, spec.negative_slope, normalized(x)).astype(spec.dtype)
    return RowOutputs(y, x.astype(stored.dtype) if spec.returns_total else None)


def normalize(
    spec: RowNormSpec, inputs: RowInputs, known: RowStatistics, across: Across = None, uses: int = 0
) -> RowOutputs:
    """`known` are the total's own statistics, which have served that many `uses` before."""
    mean, rstd, counts = jax.tree.map(lambda of_rows: of_rows[..., None], known)
    over, mask = StatisticAxes((-1,), across=across), inputs.mask

    def normalized(x: jax.Array) -> jax.Array:
        count = over.count(x, None, "int32") if counts is None else counts
        own = own_statistics(over, x, mask, count, Statistics(mean, None, 1 / rstd))
        given = Affine(over, x, mask, own.mean, own.deviation, inputs.gamma, inputs.beta)
        return affine(given.recomputed(uses))

    return finish(spec, inputs, normalized)
