"""Reads and sets the sharding in an array's type.

On an explicit mesh, the type says which mesh axes split each axis of the array. Under shard_map, it
says over which mesh axes the value varies.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from .arrays import Pytree, Tree

Typed = jax.Array | ShapedArray | jax.ShapeDtypeStruct
# The mesh axes over which one axis of an array is split, outermost first.
Names = tuple[Hashable, ...]
Spec = tuple[Names, ...]  # a PartitionSpec in which every entry is a tuple


def vary_over(array: jax.Array, axes: frozenset[Hashable]) -> jax.Array:
    """Under shard_map, marks the array as varying over these mesh axes too.

    The cast transposes to the sum over shards that a replicated parameter's gradient needs.
    """
    missing = tuple(sorted(axes - jax.typeof(array).manual_axis_type.varying, key=str))
    return lax.pcast(array, missing, to="varying") if missing else array


def vary_together(tree: Tree) -> Tree:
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
    """Removes the mesh axes that are taken, since each can split only one axis of an array."""
    return tuple(tuple(name for name in names if name not in taken) for names in spec)


def as_partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in spec))


def mesh_of(tree: Pytree[Typed]) -> AbstractMesh:
    """The arrays' mesh, or else the current one. Arrays from the host have an empty mesh."""
    meshes = (_sharding_of(array).mesh for array in jax.tree.leaves(tree))
    return next((m.abstract_mesh for m in meshes if not m.empty), jax.sharding.get_abstract_mesh())


def shard_count(mesh: AbstractMesh, names: Names) -> int:
    return math.prod(mesh.shape[name] for name in names)


def shards_along(array: Typed, axis: int) -> int:
    return shard_count(mesh_of(array), spec_of(array)[axis])


def _fitted(mesh: AbstractMesh, spec: Spec, shape: Sequence[int]) -> Spec:
    """Cuts or pads the spec to the rank of `shape`.

    It leaves an axis unsplit if the shards do not divide it, as after a broadcast or a pool.
    """
    pairs = zip(shape, spec + ((),) * len(shape), strict=False)
    return tuple(
        () if isinstance(n, int) and n % shard_count(mesh, names) else names for n, names in pairs
    )


def named_sharding(mesh: AbstractMesh, spec: Spec, shape: Sequence[int]) -> NamedSharding:
    return NamedSharding(mesh, as_partition_spec(_fitted(mesh, spec, shape)))


def resharded(array: jax.Array, spec: Spec, mesh: AbstractMesh | None = None) -> jax.Array:
    """Does nothing if the array already has that spec, which always holds off explicit meshes."""
    mesh = mesh or mesh_of(array)
    if _fitted(mesh, spec, array.shape) == spec_of(array):
        return array
    return jax.sharding.reshard(array, named_sharding(mesh, spec, array.shape))


def sharded_like(tree: Tree, like: Typed) -> Tree:
    """Reshards arrays whose axes match the leading axes of `like`, or broadcast to them."""
    mesh = mesh_of([like, *jax.tree.leaves(tree)])
    return jax.tree.map(lambda array: resharded(array, spec_of(like), mesh), tree)


def batched_like(tree: Tree, like: Typed) -> Tree:
    """Shards axis 0 of each array like that of `like`, as vmap requires."""
    mesh, spec = mesh_of([like, *jax.tree.leaves(tree)]), spec_of(like)

    def batched(array: jax.Array) -> jax.Array:
        rest = spec[1:] if array.ndim == like.ndim else without(spec_of(array)[1:], spec[0])
        return resharded(array, (spec[0], *rest), mesh)

    return jax.tree.map(batched, tree)


def replicated(tree: Tree) -> Tree:
    return jax.tree.map(lambda array: resharded(array, ()), tree)


def spec_after_reshape(array: Typed, shape: Sequence[int]) -> Spec:
    """A new axis stays split if it starts where a split axis did, and the shards divide it."""
    old, spec = array.shape, spec_of(array)
    names = {math.prod(old[:axis]): spec[axis] for axis in range(array.ndim) if old[axis] > 1}
    kept = (names.get(math.prod(shape[:i]), ()) if n > 1 else () for i, n in enumerate(shape))
    return _fitted(mesh_of(array), tuple(kept), shape)


def reshaped(array: jax.Array, shape: Sequence[int], spec: Spec) -> jax.Array:
    """Takes the result's spec, which JAX infers only for the simplest reshapes."""
    if not any(spec_of(array)):
        return array.reshape(shape)
    sharding = named_sharding(mesh_of(array), spec, shape)
    return lax.reshape(array, tuple(shape), out_sharding=sharding)


def call_with_auto_axes(
    function: Callable[[Tree], list[jax.Array]],
    operands: Tree,
    results: Sequence[Typed],
    recompute: bool = False,
) -> list[jax.Array]:
    """Calls the function with explicit mesh axes set to Auto. Its results are sharded as given.

    Under a shard_map over only some mesh axes, JAX fails on any residual that the function saves.
    With `recompute`, the backward pass needs none.
    """
    mesh = mesh_of(jax.tree.leaves(operands))
    if not mesh.explicit_axes:
        return function(operands)
    shardings = [named_sharding(mesh, spec_of(result), result.shape) for result in results]
    inner = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    return (jax.checkpoint(inner) if recompute else inner)(operands)


def take(vector: jax.Array, indices: jax.Array) -> jax.Array:
    """`vector[indices]` with clipping, sharded like the indices. JAX does not infer that."""

    def gather(operands: tuple[jax.Array, jax.Array]) -> list[jax.Array]:
        return [operands[0].at[operands[1]].get(mode="clip", wrap_negative_indices=False)]

    has_gradient = jnp.issubdtype(vector.dtype, jnp.floating)
    return call_with_auto_axes(gather, (vector, indices), [indices], recompute=has_gradient)[0]
