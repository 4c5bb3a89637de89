"""Explicit meshes: an operation says how its arrays are split, and each device runs its shards.

The shard_map is made only when a call is lowered, so no transformation ever has to pass through it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
from jax import lax
from jax.sharding import AbstractMesh

from .arrays import Pytree, Tree
from .sharding import (
    Names,
    Spec,
    Typed,
    as_partition_spec,
    mesh_of,
    named_sharding,
    names_in,
    resharded,
    shard_count,
    spec_of,
    without,
)


class Split:
    """The mesh axes that split each axis of an array. Missing and broadcast axes are not split."""

    def __init__(self, *spec: Names) -> None:
        self.spec = spec


class Partition(NamedTuple):
    """How an operation's arrays are split among the devices, like the specs of a shard_map.

    As there, one `Split` may stand for a whole subtree. Arguments are resharded to match, and each
    device runs the kernels on its shards. If a mesh axis splits an argument but not a result, such
    as a parameter's gradient, the devices' results are summed over that axis.
    """

    inputs: Pytree[Split]
    outputs: Pytree[Split]
    saved: Pytree[Split]
    # The mesh axes that split what the operation reduces over, such as a batch norm's batch. No
    # result is summed over these: the operation gets them as `Target.across`, and communicates.
    across: Names = ()
    # False if the kernels cannot work on such shards. XLA then partitions the reference instead.
    kernels_fit: bool = True
    # A backward pass also uses the reference if it needs the gradient of one of these inputs.
    plain_gradients: frozenset[str] = frozenset()


class _Complete(NamedTuple):
    array: jax.Array


def complete(array: jax.Array) -> jax.Array:
    """Marks a result as already summed over the devices. The marked value may only be returned."""
    return cast(jax.Array, _Complete(array))


def split_as(splits: Pytree[Split], types: Tree, mesh: AbstractMesh) -> Tree:
    """Gives each array type the sharding of its `Split`."""

    def typed(split: Split, array: Typed) -> jax.ShapeDtypeStruct:
        sharding = named_sharding(mesh, split.spec, array.shape)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    return jax.tree.map(
        lambda split, tree: jax.tree.map(lambda array: typed(split, array), tree), splits, types
    )


def batch_spec(operands: Sequence[Typed], batch_rank: int) -> Spec:
    specs = [spec_of(operand)[:batch_rank] for operand in operands]
    return tuple(max(names, key=len) for names in zip(*specs, strict=True))


def item_types(operands: Sequence[Typed], batch_rank: int) -> list[jax.ShapeDtypeStruct]:
    """The operands' types without the batch axes, and without the mesh axes that split those."""
    types = [jax.ShapeDtypeStruct(x.shape[batch_rank:], x.dtype) for x in operands]
    if not (mesh := mesh_of(operands)).explicit_axes:
        return types
    taken = names_in(batch_spec(operands, batch_rank))
    splits = [Split(*without(spec_of(x)[batch_rank:], taken)) for x in operands]
    return split_as(splits, types, mesh)


def on_shards(
    function: Callable[..., Pytree[jax.Array]],
    operands: Sequence[jax.Array],
    in_specs: Sequence[Spec],
    out_specs: Sequence[Spec],
    across: Names,
) -> list[jax.Array]:
    """Runs the function on each device's shards, and returns the leaves of its result."""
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
