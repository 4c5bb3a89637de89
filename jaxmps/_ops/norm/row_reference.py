"""The row norms in plain JAX: their specification, and the source of higher derivatives."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ..._checks import compute_dtype
from ..._jax.pointwise import known_as, with_derivatives
from ..._jax.workarounds import widening_barrier
from .affine import Affine, Statistics, affine, own_statistics
from .moments import Across, StatisticAxes, measure_variance
from .spec import BRANCH_PARTS, RowInputs, RowNormSpec, RowOutputs, RowStatistics


def branch_term(inputs: RowInputs) -> jax.Array:
    """What is added to x, unrounded. An absent branch counts as 0."""
    bias, scale, mask = inputs.branch_bias, inputs.branch_scale, inputs.branch_mask
    real = compute_dtype(inputs.x, inputs.branch, bias, scale)
    term = jnp.zeros_like(inputs.x, real) if inputs.branch is None else inputs.branch.astype(real)
    if bias is not None:
        term += bias
    if scale is not None:
        term = with_derivatives(lambda term, scale: (term * scale, scale, term), term, scale)
    return term if mask is None else jnp.where(mask, term, 0)


@jax.custom_jvp
def _including(inputs: RowInputs, term: jax.Array) -> jax.Array:
    """Returns x, which includes the term already, with the term's first derivative added.

    Only the innermost differentiation may add that, since outer ones get it through x. This takes
    all the inputs so that the innermost one sees the call, whichever of them it varies.
    """
    return inputs.x


_including.defjvp(lambda primals, tangents: (primals[0].x, tangents[0].x + tangents[1]))


def from_total(inputs: RowInputs) -> RowInputs:
    """Takes inputs whose x is the total. The result has no branch, and has the same tangent."""
    if not inputs.has_branch_parts:
        return inputs
    term = branch_term(inputs)
    x = _including(inputs._replace(x=inputs.x.astype(term.dtype)), term)
    return inputs._replace(x=x, branch=None, **dict.fromkeys(BRANCH_PARTS))


def total_of(inputs: RowInputs) -> jax.Array:
    if inputs.branch is None:
        return inputs.x
    with jax.numpy_dtype_promotion("standard"):
        exact = inputs.x + inputs.branch
        if inputs.has_branch_parts:
            exact = (inputs.x + branch_term(inputs)).astype(exact.dtype)
    return widening_barrier(exact)


def measure(spec: RowNormSpec, inputs: RowInputs, across: Across = None) -> RowStatistics:
    """The results have no derivatives until `normalize` attaches them."""
    x, mask = lax.stop_gradient(total_of(inputs)).astype(spec.real), inputs.mask
    over = StatisticAxes((-1,), across=across)
    count = over.count(x, mask, "int32").astype(x.dtype)
    found = measure_variance(over, x, mask, count, spec.centred)
    epsilon = spec.epsilon if inputs.epsilon is None else lax.stop_gradient(inputs.epsilon)
    mean, rstd = found.mean if spec.centred else None, found.rstd(epsilon)
    kept = RowStatistics(mean, rstd, None if mask is None else count)
    return jax.tree.map(lambda column: column[..., 0], kept)


def finish(
    spec: RowNormSpec, inputs: RowInputs, normalized: Callable[[jax.Array], jax.Array]
) -> RowOutputs:
    # The total is converted once for both uses, so that its gradient is rounded once.
    stored = total_of(inputs)
    x = stored.astype(spec.real)
    y = spec.activated(normalized(x))
    return RowOutputs(y, known_as(stored, x.astype(stored.dtype)) if spec.returns_total else None)


def normalize(
    spec: RowNormSpec, inputs: RowInputs, known: RowStatistics, across: Across = None, uses: int = 0
) -> RowOutputs:
    """`known` has the statistics of the total. For `uses`, see `Affine.recomputed`."""
    mean, rstd, counts = jax.tree.map(lambda of_rows: of_rows[..., None], known)
    over, mask = StatisticAxes((-1,), across=across), inputs.mask

    def normalized(x: jax.Array) -> jax.Array:
        count = over.count(x, None, "int32") if counts is None else counts
        own = own_statistics(over, x, mask, count, Statistics(mean, None, 1 / rstd))
        given = Affine(over, x, mask, own.mean, own.deviation, inputs.gamma, inputs.beta)
        return affine(given.recomputed(uses))

    return finish(spec, inputs, normalized)
