"""Batch norm in training: measure, merge across devices, normalise.

The steps are separate operations, so that JAX itself handles the collectives between them. Left to
autodiff, x's gradient would be written twice and added; the rule here arranges the same derivative
so that its transpose is one pass that sums and one that writes.
"""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from .._operation import apply, apply_and_save, tangent
from .operations import Measure, Normalize, NormalizeAndContribute
from .spec import NormInputs, NormSpec
from .statistics import Moments, merge

AxisNames = tuple[Hashable, ...]


def measure(spec: NormSpec, axes: AxisNames, backend: str | None, inputs: NormInputs) -> Moments:
    moments = apply(Measure(spec), NormInputs(x=inputs.x, mask=inputs.mask), backend)
    if not axes:
        return moments
    return merge(moments, lambda a: lax.psum(a, axes), lambda a: lax.pmax(a, axes))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def train(
    spec: NormSpec, axes: AxisNames, backend: str | None, inputs: NormInputs
) -> tuple[jax.Array, Moments]:
    moments = measure(spec, axes, backend, inputs)
    return apply(Normalize(spec), inputs._replace(**moments._asdict()), backend), moments


def _train_jvp(
    spec: NormSpec, axes: AxisNames, backend: str | None, primals: Any, tangents: Any
) -> Any:
    moments = measure(spec, axes, backend, primals[0])
    inputs = primals[0]._replace(**moments._asdict())
    y, gates = apply_and_save(Normalize(spec), inputs, backend)

    varied = NormInputs(*(None if isinstance(t, SymbolicZero) else t for t in tangents[0]))
    varied = varied._replace(mask=None)
    if varied.x is None:
        dmean = dvariance = jnp.zeros_like(moments.mean)
        dy = tangent(Normalize(spec), inputs, gates, varied, backend)
    else:
        of_elements = NormInputs(x=varied.x, residual=varied.residual)
        dy, *shares = tangent(NormalizeAndContribute(spec), inputs, gates, of_elements, backend)
        dmean, dvariance = lax.psum(shares, axes) if axes else shares
        of_channels = varied._replace(x=None, residual=None, mean=dmean, variance=dvariance)
        dy += tangent(Normalize(spec), inputs, gates, of_channels, backend)
    no_count = np.zeros(moments.count.shape, jax.dtypes.float0)
    return (y, moments), (dy, Moments(dmean, dvariance, no_count))  # type: ignore[arg-type]


train.defjvp(_train_jvp, symbolic_zeros=True)
