"""Makes the primitives fit JAX's two kinds of sharded type: shard_map's and explicit meshes'."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

_Tree = TypeVar("_Tree")
_Results = TypeVar("_Results")


def vary_together(tree: _Tree) -> _Tree:
    """Under shard_map, makes every array vary over every axis that any of them does.

    The cast transposes to the sum over shards that a replicated parameter's gradient needs.
    """

    def varying(array: jax.Array) -> frozenset[Hashable]:
        return jax.typeof(array).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(tree)))

    def cast(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying(array), key=str))
        return lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree)


def spec_of(array: jax.Array) -> tuple[Hashable, ...]:
    """The explicit mesh axes of each of the array's axes."""
    spec = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (array.ndim - len(spec))


def call_with_auto_axes(
    function: Callable[[_Tree], _Results], operands: _Tree, out_specs: object
) -> _Results:
    """`function(operands)`, with explicit mesh axes left to the compiler inside.

    `out_specs` gives the results' explicit shardings, as a pytree prefix of PartitionSpecs.
    """
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands)]
    mesh = next((m for m in [jax.sharding.get_abstract_mesh(), *meshes] if m.explicit_axes), None)
    if mesh is None:
        return function(operands)
    shardings = jax.tree.map(
        lambda spec: NamedSharding(mesh, spec),
        out_specs,
        is_leaf=lambda node: isinstance(node, PartitionSpec),
    )
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(
        operands
    )
