"""Batch norm over named axes: measure, merge across the axes, normalise.

The steps are separate operations, so that JAX itself handles the collectives between them. Left to
autodiff, x's gradient would be written twice and added. The JVP rule here is arranged so that its
transpose makes two passes over memory: one sums the per-channel gradients, and one writes dx.

Summing the devices' moments directly would be inaccurate, unless they first agreed on a pivot. So
each device fills its own row of a table of zeros, one psum completes it, and each merges the rows.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence, Set
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from ..._backends.backend import REFERENCE
from ..._backends.choice import Request
from ..._jax.arrays import required, total
from ..._jax.derivatives import apply, apply_and_save, tangent
from ..._jax.operation import Gradients, Operation, Target
from ..._jax.partition import Partition, Split
from ..._jax.pieces import Pieces
from ..._jax.primitive import reduce_over
from ..._jax.sharding import call_with_auto_axes, spec_of, vary_over
from .channel_operations import Measure, Normalize, NormalizeAndContribute
from .channel_reference import deviation_of
from .moments import Moments, merge_named, merge_stacked
from .spec import NormInputs, NormSpec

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


class Shards(NamedTuple):
    """The shards that share their statistics. The fields are keywords of JAX's collectives."""

    axis_name: tuple[Hashable, ...]
    axis_index_groups: tuple[tuple[int, ...], ...] | None = None


def _measure(spec: NormSpec, shards: Shards, backend: Request, inputs: NormInputs) -> Moments:
    moments = apply(Measure(spec), NormInputs(x=inputs.x, mask=inputs.mask), backend)
    # Merge over vmap's axes first, which each device can do alone, and then over the mesh's.
    mesh_axes = jax.sharding.get_abstract_mesh().manual_axes
    for name in shards.axis_name:
        if name not in mesh_axes:
            if shards.axis_index_groups:
                raise NotImplementedError("axis_index_groups under vmap")
            moments = merge_mapped(name, moments)
    names = tuple(name for name in shards.axis_name if name in mesh_axes)
    mean, variance, count = merge_devices(moments, names, shards.axis_index_groups)
    # The statistics' tangents come from the same call as y's, so vmap and shard_map see them vary
    # wherever gamma, beta or the residual does. JAX requires the values to vary as their tangents
    # do, so they get a false dependence on those arguments, which XLA folds away.
    arguments = jax.tree.leaves((inputs.gamma, inputs.beta, inputs.residual))
    anchor = _psum(shards, total([lax.stop_gradient(a).sum(dtype=spec.real) for a in arguments]))
    return Moments(jnp.where(True, mean, anchor), jnp.where(True, variance, anchor), count)


def _psum(shards: Shards, share: jax.Array) -> jax.Array:
    # JAX sums over several mesh axes only if the value varies along all of them or none.
    mesh_axes = frozenset(shards.axis_name) & {*jax.sharding.get_abstract_mesh().manual_axes}
    if mesh_axes & jax.typeof(share).manual_axis_type.varying:
        share = vary_over(share, mesh_axes)
    # JAX's psum over a vmap axis gets the explicit sharding of the other axes wrong.
    return call_with_auto_axes(lambda x: [lax.psum(x, **shards._asdict())], share, [share])[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def train(
    spec: NormSpec, shards: Shards, backend: Request, inputs: NormInputs
) -> tuple[jax.Array, Moments]:
    moments = _measure(spec, shards, backend, inputs)
    return apply(Normalize(spec), inputs.with_moments(moments), backend), moments


@functools.partial(train.defjvp, symbolic_zeros=True)
def _train_jvp(
    spec: NormSpec,
    shards: Shards,
    backend: Request,
    primals: tuple[NormInputs],
    tangents: tuple[NormInputs],
) -> tuple[tuple[jax.Array, Moments], tuple[jax.Array, Moments]]:
    moments = _measure(spec, shards, backend, primals[0])
    inputs = primals[0].with_moments(moments)
    inputs = inputs._replace(deviation=deviation_of(spec, inputs))
    y, relu_mask = apply_and_save(Normalize(spec), inputs, backend)

    def varied(*names: str) -> dict[str, jax.Array]:
        given = {name: getattr(tangents[0], name) for name in names}
        return {name: t for name, t in given.items() if not isinstance(t, SymbolicZero)}

    tangent_of_y = functools.partial(tangent, Normalize(spec), inputs, relu_mask, backend=backend)
    constant = zero_from_primal(moments, symbolic_zeros=True)
    if not varied("x"):
        return (y, moments), (tangent_of_y(varied("gamma", "beta", "residual")), constant)
    of_elements = varied("x", "residual")
    direct, *shares = tangent(NormalizeAndContribute(spec), inputs, relu_mask, of_elements, backend)
    # Each has its own psum, so that an unused tangent gets no cotangent and costs no collective.
    dmean, dvariance, ddeviation = (_psum(shards, required(share)) for share in shares)
    of_channels = varied("gamma", "beta") | dict(mean=dmean, deviation=ddeviation)
    dy = required(direct) + tangent_of_y(of_channels)
    return (y, moments), (dy, constant._replace(mean=dmean, variance=dvariance))
