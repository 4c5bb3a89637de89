"""Merges the moments of several devices in one collective.

Summing the moments directly would be inaccurate, unless a collective first agreed on a pivot. So
each device fills its own row of a table of zeros, one psum completes it, and each merges the rows.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence, Set

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._backends.backend import REFERENCE
from ..._jax.derivatives import apply
from ..._jax.operation import Gradients, Operation, Target
from ..._jax.partition import Partition, Split
from ..._jax.pieces import Pieces
from ..._jax.primitive import reduce_over
from ..._jax.sharding import call_with_auto_axes, spec_of
from .moments import Moments, merge_named, merge_stacked

# The table holds a count as two floats of this many bits each, so that it stays exact.
_HALF_BITS = 16


def _own_table(part: Moments, index: jax.Array, rows: int) -> jax.Array:
    # With jnp.divmod here, the partitioner of jaxlib 0.11.2 crashes on GPUs.
    halves = part.count >> _HALF_BITS, part.count & (2**_HALF_BITS - 1)
    row = jnp.stack([part.mean, part.variance, *(h.astype(part.mean.dtype) for h in halves)])
    is_own = jnp.arange(rows, dtype=index.dtype) == index
    return jnp.where(jnp.expand_dims(is_own, range(1, 1 + row.ndim)), row[None], 0)


def _merge_table(table: jax.Array, count_dtype: np.dtype) -> Moments:
    mean, variance, *halves = jnp.moveaxis(table, 1, 0)
    high, low = (half.astype(count_dtype) for half in halves)
    return merge_stacked(Moments(mean, variance, high << _HALF_BITS | low))


def merge_devices(
    part: Moments, axis_name: tuple[Hashable, ...], groups: Sequence[Sequence[int]] | None = None
) -> Moments:
    """Merges over axes of a shard_map."""
    if not axis_name:
        return part
    own = _own_table(part, lax.axis_index(axis_name), lax.axis_size(axis_name))
    return _merge_table(lax.psum(own, axis_name, axis_index_groups=groups), part.count.dtype)


def merge_pieces(parts: Moments) -> Moments:
    """Merges along an axis 0 that XLA may have sharded."""
    count = parts.mean.shape[0]
    if not isinstance(count, int) or count == 1:
        return merge_stacked(parts)
    tables = jax.vmap(functools.partial(_own_table, rows=count))(parts, jnp.arange(count))
    return _merge_table(tables.sum(0), parts.count.dtype)


@dataclasses.dataclass(frozen=True)
class _Merge(Operation[Moments, Moments, Moments]):
    """Merges along axis 0. As an operation, it learns at lowering how that axis may be sharded."""

    name = "batch norm"
    IS_COMPOSITE = True

    def partition(self, inputs: Moments) -> Partition:
        spec = spec_of(inputs.mean)
        return Partition(Split(*spec), Split(*spec[1:]), Split(*spec[1:]), across=spec[0])

    def reference(self, inputs: Moments) -> tuple[Moments, Moments]:
        merged = merge_stacked(inputs)
        return merged, merged

    def forward(self, target: Target, inputs: Moments, save: bool) -> tuple[Moments, Moments]:
        pieces = Pieces.along_axis_0(target, inputs.mean.shape)
        parts = pieces.map(lambda _, piece: merge_stacked(piece), inputs)
        merged = merge_devices(merge_pieces(parts), target.across)
        return merged, merged

    def backward(
        self, target: Target, inputs: Moments, saved: Moments, cotangents: Moments, wanted: Set[str]
    ) -> Gradients:
        share = inputs.count / jnp.maximum(saved.count, 1)[None]
        dmean, dvariance = (0 if part is None else part[None] for part in cotangents[:2])
        gap = jnp.where(share == 0, 0, inputs.mean - saved.mean[None])
        return dict(mean=share * (dmean + 2 * gap * dvariance), variance=share * dvariance)


def _merge_examples(*stacked: jax.Array) -> Moments:
    return apply(_Merge(), Moments(*stacked), REFERENCE)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def merge_mapped(axis_name: Hashable, part: Moments) -> Moments:
    """Merges over an axis of a vmap, which may itself be sharded."""
    return Moments(*reduce_over(axis_name, _merge_examples, *part))


@merge_mapped.defjvp
def _merge_mapped_jvp(
    axis_name: Hashable, primals: tuple[Moments], tangents: tuple[Moments]
) -> tuple[Moments, Moments]:
    def derivative(operands: tuple[tuple[Moments], tuple[Moments]]) -> list[jax.Array]:
        return list(jax.jvp(lambda part: merge_named(part, (axis_name,)), *operands)[1][:2])

    merged = merge_mapped(axis_name, *primals)
    dmean, dvariance = call_with_auto_axes(derivative, (primals, tangents), merged[:2])
    return merged, tangents[0]._replace(mean=dmean, variance=dvariance)
