"""What each primitive of derivatives.py computes: its types, its reference and its kernels.

In every pytree here, a zero tangent or cotangent is None.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from .._backends.choice import Request
from .operation import Inputs, Operation, Outputs, Saved
from .partition import batch_spec, item_types, on_shards, split_as
from .primitive import Shaped, batch_shape, map_items
from .sharding import mesh_of, shard_count, spec_of, vary_together
from .target import Target

_Tree = TypeVar("_Tree")


def structure_of(tree: object) -> Any:
    """jaxlib's type stubs give a tree's structure no methods."""
    return jax.tree.structure(tree)


def _is_none(value: object) -> bool:
    return value is None


def only_where(flags: object, tree: _Tree) -> _Tree:
    """The tree with None wherever `flags`, which has its form, has None or False."""
    return jax.tree.map(
        lambda flag, x: None if flag is None or flag is False else x, flags, tree, is_leaf=_is_none
    )


def overlay(base: _Tree, changes: _Tree) -> _Tree:
    return jax.tree.map(
        lambda new, old: old if new is None else new, changes, base, is_leaf=_is_none
    )


def _floating(tree: _Tree) -> _Tree:
    return jax.tree.map(lambda y: y if jnp.issubdtype(y.dtype, jnp.inexact) else None, tree)


def _floating_outputs(
    operation: Operation[Inputs, Outputs, Saved], inputs: Inputs, saved: Saved, changes: Inputs
) -> Outputs:
    outputs = operation.resume(overlay(inputs, changes), saved)
    return vary_together((_floating(outputs), inputs))[0]


@functools.lru_cache(maxsize=4096)
def _reference_types(
    operation: Operation[Inputs, Outputs, Saved], inputs: Inputs
) -> tuple[Outputs, Saved]:
    """The other stages' types follow from these. Tracing their derivatives would take longer."""
    bare = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
    types = jax.eval_shape(operation.reference, bare)
    if not (mesh := mesh_of(inputs)).explicit_axes:
        return types
    return split_as(operation.partition(inputs)[1:3], types, mesh)


@dataclasses.dataclass(frozen=True)
class Forward:
    operation: Operation[Any, Any, Any]
    save: bool

    def types(self, inputs: Hashable) -> object:
        outputs, saved = _reference_types(self.operation, inputs)
        return outputs, saved if self.save else None

    def wanted_names(self, inputs: object) -> set[str]:
        return set()

    def reference(self, inputs: object) -> object:
        outputs, saved = self.operation.reference(inputs)
        return outputs, saved if self.save else None

    def kernels(self, target: Target, inputs: object) -> object:
        outputs, saved = self.operation.forward(target, inputs, self.save)
        return outputs, saved if self.save else None


@dataclasses.dataclass(frozen=True)
class Tangent:
    operation: Operation[Any, Any, Any]

    def types(self, inputs: Hashable, *_: object) -> object:
        return _floating(_reference_types(self.operation, inputs)[0])

    def reference(self, inputs: Inputs, saved: object, tangents: Inputs) -> object:
        function = functools.partial(_floating_outputs, self.operation, inputs, saved)
        return jax.jvp(function, (only_where(tangents, inputs),), (tangents,))[1]


@dataclasses.dataclass(frozen=True)
class Backward:
    operation: Operation[Any, Any, Any]
    wanted: tuple[bool, ...]  # for each leaf of the inputs

    def types(self, inputs: Hashable, *_: object) -> object:
        return only_where(structure_of(inputs).unflatten(self.wanted), inputs)

    def reference(self, inputs: Inputs, saved: object, cotangents: object) -> object:
        def function(varied: Inputs) -> object:
            return only_where(cotangents, _floating_outputs(self.operation, inputs, saved, varied))

        wanted = structure_of(inputs).unflatten(self.wanted)
        return jax.vjp(function, only_where(wanted, inputs))[1](cotangents)[0]

    def kernels(self, target: Target, inputs: Inputs, saved: object, cotangents: object) -> object:
        wanted = self.wanted_names(inputs)
        found = self.operation.backward(target, inputs, saved, cotangents, wanted)
        return inputs._make(found[name] if name in wanted else None for name in inputs._fields)

    def wanted_names(self, inputs: object) -> set[str]:
        flags = structure_of(inputs).unflatten(self.wanted)
        return {name for name, flag in flags._asdict().items() if flag}


Stage = Forward | Tangent | Backward


@dataclasses.dataclass(frozen=True)
class StageCall:
    """A stage, with the structure of its arguments and the backend that was asked for."""

    stage: Stage
    arguments: Any
    request: Request

    def of(self, operation: Operation[Any, Any, Any]) -> "StageCall":
        return dataclasses.replace(self, stage=dataclasses.replace(self.stage, operation=operation))

    def reference(self, batch_rank: int, *leaves: jax.Array) -> object:
        if batch_rank == 0:
            return self.stage.reference(*self.arguments.unflatten(leaves))
        return map_items(functools.partial(self.reference, batch_rank - 1), leaves)

    def kernels(self, target: Target, batch_rank: int, *leaves: jax.Array) -> object:
        assert not isinstance(self.stage, Tangent)
        if batch_rank == 0:
            return self.stage.kernels(target, *self.arguments.unflatten(leaves))
        item_target = target.mapped(*batch_shape(leaves, 1))
        return map_items(functools.partial(self.kernels, item_target, batch_rank - 1), leaves)

    def kernels_on_shards(self, target: Target, batch_rank: int, *leaves: jax.Array) -> object:
        """On an explicit mesh."""
        mesh, batch = mesh_of(leaves), batch_spec(leaves, batch_rank)
        given = self.arguments.unflatten(item_types(leaves, batch_rank))
        inputs, outputs, saved, across, *_ = self.stage.operation.partition(given[0])
        arguments = split_as((inputs, saved, outputs)[: len(given)], given, mesh)
        in_specs, out_specs = (
            [batch + spec_of(x) for x in jax.tree.leaves(types)]
            for types in (arguments, self.stage.types(*arguments))
        )
        local = dataclasses.replace(
            target,
            devices=target.devices // shard_count(mesh, mesh.explicit_axes),
            across=tuple(name for name in across if mesh.shape[name] > 1),
        )
        function = functools.partial(self.kernels, local, batch_rank)
        return on_shards(function, leaves, in_specs, out_specs, across)

    def fits_shards(self, batch_rank: int, operands: Sequence[Shaped]) -> bool:
        assert not isinstance(self.stage, Tangent)
        inputs, *_ = self.arguments.unflatten(item_types(operands, batch_rank))
        partition, wanted = self.stage.operation.partition(inputs), self.stage.wanted_names(inputs)
        return partition.kernels_fit and wanted.isdisjoint(partition.plain_gradients)

    def results(self, batch_rank: int, operands: Sequence[Shaped]) -> object:
        """The shapes, dtypes and shardings of one item's results."""
        return self.stage.types(*self.arguments.unflatten(item_types(operands, batch_rank)))
