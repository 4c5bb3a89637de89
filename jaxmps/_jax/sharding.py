"""Reads and sets JAX's two kinds of sharded type: shard_map's and explicit meshes'."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

Typed = jax.Array | ShapedArray | jax.ShapeDtypeStruct
# The mesh axes over which one axis of an array is split, outermost first.
Names = tuple[Hashable, ...]
Spec = tuple[Names, ...]

_Tree = TypeVar("_Tree")


def vary_over(array: jax.Array, axes: frozenset[Hashable]) -> jax.Array:
    """Under shard_map, marks the array as varying over these mesh axes too.

    The cast transposes to the sum over shards that a replicated parameter's gradient needs.
    """
    missing = tuple(sorted(axes - jax.typeof(array).manual_axis_type.varying, key=str))
    return lax.pcast(array, missing, to="varying") if missing else array


def vary_together(tree: _Tree) -> _Tree:
    """Under shard_map, makes every array vary over every axis that any of them does."""
    varying = (jax.typeof(array).manual_axis_type.varying for array in jax.tree.leaves(tree))
    axes = frozenset[Hashable]().union(*varying)
    return jax.tree.map(lambda array: vary_over(array, axes), tree)


def _sharding_of(array: Typed) -> NamedSharding:
    return (array if isinstance(array, ShapedArray) else jax.typeof(array)).sharding


def spec_of(array: Typed) -> Spec:
    """The explicit mesh axes of each of the array's axes."""
    parts = tuple(_sharding_of(array).spec)
    spec = tuple(() if p is None else p if isinstance(p, tuple) else (p,) for p in parts)
    return spec + ((),) * (array.ndim - len(spec))


def names_in(spec: Iterable[Names]) -> Names:
    return tuple(name for names in spec for name in names)


def without(spec: Spec, taken: Names) -> Spec:
    """A mesh axis can split only one axis of an array."""
    return tuple(tuple(name for name in names if name not in taken) for names in spec)


def as_partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in spec))


def mesh_of(tree: object) -> AbstractMesh:
    """Arrays that came from the host are on an empty one."""
    meshes = (_sharding_of(array).mesh for array in jax.tree.leaves(tree))
    return next((m.abstract_mesh for m in meshes if not m.empty), jax.sharding.get_abstract_mesh())


def shard_count(mesh: AbstractMesh, names: Names) -> int:
    return math.prod(mesh.shape[name] for name in names)


def shards_along(array: Typed, axis: int) -> int:
    return shard_count(mesh_of(array), spec_of(array)[axis])


def fitted(mesh: AbstractMesh, spec: Spec, shape: Sequence[int]) -> Spec:
    """For an array that has only the first of the spec's axes, or broadcasts along some."""
    pairs = zip(shape, spec + ((),) * len(shape), strict=False)
    return tuple(() if n == 1 and shard_count(mesh, names) != 1 else names for n, names in pairs)


def resharded(array: jax.Array, spec: Spec, mesh: AbstractMesh | None = None) -> jax.Array:
    """Does nothing to an array that has that spec, as all do outside explicit meshes."""
    mesh = mesh or mesh_of(array)
    spec = fitted(mesh, spec, array.shape)
    if spec == spec_of(array):
        return array
    return jax.sharding.reshard(array, NamedSharding(mesh, as_partition_spec(spec)))


def sharded_like(tree: _Tree, like: Typed) -> _Tree:
    """For arrays whose axes are the first of `like`'s, or broadcast to them."""
    mesh = mesh_of((like, tree))
    return jax.tree.map(lambda array: resharded(array, spec_of(like), mesh), tree)


def batched_like(tree: _Tree, like: Typed) -> _Tree:
    """vmap wants axis 0 of all its arrays to be sharded alike."""
    mesh, spec = mesh_of((like, tree)), spec_of(like)

    def batched(array: jax.Array) -> jax.Array:
        rest = spec[1:] if array.ndim == like.ndim else without(spec_of(array)[1:], spec[0])
        return resharded(array, (spec[0], *rest), mesh)

    return jax.tree.map(batched, tree)


def replicated(tree: _Tree) -> _Tree:
    return jax.tree.map(lambda array: resharded(array, ()), tree)


def reshaped(array: jax.Array, shape: Sequence[int], spec: Spec) -> jax.Array:
    """JAX infers the result's sharding only for the simplest reshapes."""
    if not any(spec_of(array)):
        return array.reshape(shape)
    mesh = mesh_of(array)
    sharding = NamedSharding(mesh, as_partition_spec(fitted(mesh, spec, shape)))
    return lax.reshape(array, tuple(shape), out_sharding=sharding)


def call_with_auto_axes(
    function: Callable[[_Tree], list[jax.Array]],
    operands: _Tree,
    results: Sequence[Typed],
    recompute: bool = False,
) -> list[jax.Array]:
    """`function(operands)`, sharded like `results`, with explicit axes left to XLA inside.

    Inside a shard_map over only some axes, JAX fails on a residual that was made in there. With
    `recompute`, a backward pass keeps none.
    """
    mesh = mesh_of(operands)
    if not mesh.explicit_axes:
        return function(operands)
    shardings = [NamedSharding(mesh, as_partition_spec(spec_of(result))) for result in results]
    inner = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    return (jax.checkpoint(inner) if recompute else inner)(operands)


def take(vector: jax.Array, indices: jax.Array) -> jax.Array:
    """Sharded like the indices, which JAX does not infer. Those out of range are clipped."""

    def gather(operands: tuple[jax.Array, jax.Array]) -> list[jax.Array]:
        return [operands[0].at[operands[1]].get(mode="clip", wrap_negative_indices=False)]

    has_gradient = jnp.issubdtype(vector.dtype, jnp.floating)
    return call_with_auto_axes(gather, (vector, indices), [indices], recompute=has_gradient)[0]
