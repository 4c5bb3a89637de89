"""Batch norm over named axes: measure, merge across the axes, normalise.

The steps are separate operations, so that JAX itself handles the collectives between them. Left to
autodiff, x's gradient would be written twice and added; the rule here arranges the same derivative
so that its transpose is one pass that sums and one that writes.
"""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from .._operation import apply, apply_and_save, tangent
from .operations import Measure, Normalize, NormalizeAndContribute
from .spec import NormInputs, NormSpec
from .statistics import Moments, merge

AxisNames = tuple[Hashable, ...]


def _measure(spec: NormSpec, axes: AxisNames, backend: str | None, inputs: NormInputs) -> Moments:
    mean, variance, count = apply(Measure(spec), NormInputs(x=inputs.x, mask=inputs.mask), backend)
    # Their tangents come from one call with y's, so vmap and shard_map map them wherever any
    # argument is mapped, and the values must match. XLA folds this dependence away.
    arguments = jax.tree.leaves((inputs.gamma, inputs.beta, inputs.residual))
    anchor = sum(lax.stop_gradient(a).sum(dtype=spec.real) for a in arguments)
    moments = Moments(jnp.where(True, mean, anchor), jnp.where(True, variance, anchor), count)
    return merge(moments, lambda a: lax.psum(a, axes), lambda a: lax.pmax(a, axes))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def train(
    spec: NormSpec, axes: AxisNames, backend: str | None, inputs: NormInputs
) -> tuple[jax.Array, Moments]:
    moments = _measure(spec, axes, backend, inputs)
    return apply(Normalize(spec), inputs._replace(**moments._asdict()), backend), moments


@functools.partial(train.defjvp, symbolic_zeros=True)
def _train_jvp(
    spec: NormSpec, axes: AxisNames, backend: str | None, primals: Any, tangents: Any
) -> Any:
    moments = _measure(spec, axes, backend, primals[0])
    inputs = primals[0]._replace(**moments._asdict())
    y, gates = apply_and_save(Normalize(spec), inputs, backend)

    varied = NormInputs(*(None if isinstance(t, SymbolicZero) else t for t in tangents[0]))
    varied = varied._replace(mask=None)
    constant = zero_from_primal(moments, symbolic_zeros=True)
    if varied.x is None:
        return (y, moments), (tangent(Normalize(spec), inputs, gates, varied, backend), constant)
    of_elements = NormInputs(x=varied.x, residual=varied.residual)
    dy, *shares = tangent(NormalizeAndContribute(spec), inputs, gates, of_elements, backend)
    dmean, dvariance = lax.psum(shares, axes)
    of_channels = varied._replace(x=None, residual=None, mean=dmean, variance=dvariance)
    dy += tangent(Normalize(spec), inputs, gates, of_channels, backend)
    return (y, moments), (dy, constant._replace(mean=dmean, variance=dvariance))
