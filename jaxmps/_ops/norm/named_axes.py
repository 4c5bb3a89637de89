"""Batch norm over named axes: measure, merge across the axes, normalise.

The steps are separate operations, so that JAX itself handles the collectives between them. Left to
autodiff, x's gradient would be written twice and added. The JVP rule here is arranged so that its
transpose makes two passes over memory: one sums the per-channel gradients, and one writes dx.
"""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from ..._backends.choice import Request
from ..._jax.arrays import required, total
from ..._jax.derivatives import apply, apply_and_save, tangent
from ..._jax.sharding import call_with_auto_axes, vary_over
from .channel_operations import Measure, Normalize, NormalizeAndContribute
from .channel_reference import deviation_of
from .moments import Moments, merge_devices, merge_mapped
from .spec import NormInputs, NormSpec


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
