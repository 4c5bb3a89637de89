"""Explicit meshes: an operation says how its arrays are split, and each device runs its shards.

The shard_map is made only when a call is lowered, so no transformation ever has to pass through it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding

from .sharding import (
    Names,
    Spec,
    Typed,
    as_partition_spec,
    fitted,
    mesh_of,
    names_in,
    resharded,
    shard_count,
    spec_of,
    without,
)

_Tree = TypeVar("_Tree")


class Split:
    """A spec as one leaf of a pytree. It serves every array below it, as `fitted` says."""

    def __init__(self, *spec: Names) -> None:
        self.spec = spec


class Partition(NamedTuple):
    """The first three are pytree prefixes of `Split`s. Arguments are resharded to match them."""

    inputs: object
    outputs: object
    saved: object
    # The mesh axes that split what the operation reduces over. It exchanges what it needs over
    # these itself; over any other that a result lacks, the shards' results are summed for it.
    across: Names = ()
    # If the kernels cannot work on such shards, XLA partitions the reference in their place.
    kernels_fit: bool = True
    # It does the same for a backward pass that wants the gradient of one of these inputs.
    plain_gradients: frozenset[str] = frozenset()


class _Complete(NamedTuple):
    array: jax.Array


def complete(array: jax.Array) -> jax.Array:
    """Marks a result of the kernels as summed over all shards already. Only return it."""
    return cast(jax.Array, _Complete(array))


def split_as(splits: object, types: _Tree, mesh: AbstractMesh) -> _Tree:
    """The shapes and dtypes, with shardings."""

    def typed(split: Split, array: Typed) -> jax.ShapeDtypeStruct:
        spec = as_partition_spec(fitted(mesh, split.spec, array.shape))
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(
        lambda split, tree: jax.tree.map(lambda array: typed(split, array), tree), splits, types
    )


def batch_spec(operands: Sequence[Typed], batch_rank: int) -> Spec:
    specs = [spec_of(operand)[:batch_rank] for operand in operands]
    return tuple(max(names, key=len) for names in zip(*specs, strict=True))


def item_types(operands: Sequence[Typed], batch_rank: int) -> list[jax.ShapeDtypeStruct]:
    """Without the batch axes, and without the mesh axes that split those."""
    types = [jax.ShapeDtypeStruct(x.shape[batch_rank:], x.dtype) for x in operands]
    if not (mesh := mesh_of(operands)).explicit_axes:
        return types
    taken = names_in(batch_spec(operands, batch_rank))
    splits = [Split(*without(spec_of(x)[batch_rank:], taken)) for x in operands]
    return split_as(splits, types, mesh)


def on_shards(
    function: Callable[..., object],
    operands: Sequence[jax.Array],
    in_specs: Sequence[Spec],
    out_specs: Sequence[Spec],
    across: Names,
) -> list[jax.Array]:
    """The leaves of `function(*operands)`, which each device runs on its shards."""
    mesh = mesh_of(operands)
    operands = [resharded(x, spec, mesh) for x, spec in zip(operands, in_specs, strict=True)]
    used = {name for x in operands for name in names_in(spec_of(x))}

    def summed(result: jax.Array | _Complete, spec: Spec) -> jax.Array:
        if isinstance(result, _Complete):
            return result.array
        lacking = used - {*names_in(spec), *across}
        names = tuple(name for name in mesh.axis_names if name in lacking)
        return lax.psum(result, names) if shard_count(mesh, names) > 1 else result

    def local(*shards: jax.Array) -> list[jax.Array]:
        results = jax.tree.leaves(function(*shards), lambda node: isinstance(node, _Complete))
        return [summed(result, spec) for result, spec in zip(results, out_specs, strict=True)]

    return jax.shard_map(
        local,
        mesh=mesh,
        in_specs=tuple(as_partition_spec(spec_of(x)) for x in operands),
        out_specs=[as_partition_spec(spec) for spec in out_specs],
        axis_names={*mesh.explicit_axes},
        check_vma=False,
    )(*operands)
