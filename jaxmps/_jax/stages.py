"""What each primitive of derivatives.py computes, and the choice of kernels or plain JAX for it.

In every pytree here, a zero tangent or cotangent is None.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from .._backends.backend import Backend
from .._backends.choice import Request, check_named, lower_on_backend, uses_plugin_norms
from .._backends.host import CPU
from .._backends.mps import MPS
from .._policy import automatic_backend
from .operation import Inputs, Operation, Outputs, Saved, Target
from .partition import batch_spec, item_types, on_shards, split_as
from .primitive import Lowered, Shaped, batch_shape, map_items, operand_types
from .sharding import (
    call_with_auto_axes,
    mesh_of,
    shard_count,
    sharded_like,
    spec_of,
    vary_together,
)
from .workarounds import declare_cost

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


def automatic_devices(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices XLA may spread a call over; shard_map's own axes are already split."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return math.prod(sizes[name] for name in sizes if name not in context.manual_axes)
    return context.num_devices


def lower_stage(
    ctx: mlir.LoweringRuleContext,
    *operands: mlir.ir.Value,
    call: StageCall,
    batch_rank: int,
    platform: str | None,
) -> Lowered:
    operation, types = call.stage.operation, operand_types(ctx)
    is_explicit = bool(mesh_of(types).explicit_axes)
    is_exported = ctx.module_context.lowering_parameters.for_export

    def lower(function: Callable[..., object]) -> Lowered:
        def run(*leaves: jax.Array) -> list[jax.Array]:
            pairs = zip(jax.tree.leaves(function(*leaves)), ctx.avals_out, strict=True)
            return [sharded_like(result.astype(aval.dtype), aval) for result, aval in pairs]

        return mlir.lower_fun(run)(ctx, *operands)

    def reference(call: StageCall, *leaves: jax.Array) -> list[jax.Array]:
        return call_with_auto_axes(
            lambda leaves: jax.tree.leaves(call.reference(batch_rank, *leaves)),
            leaves,
            ctx.avals_out,
        )

    def lower_kernels(backend: Backend | None) -> Lowered:
        target = Target(
            backend,
            automatic_devices(ctx),
            is_on_cpu=platform == CPU.platform,
            is_on_plugin=platform == MPS.platform,
        )
        kernels = call.kernels_on_shards if is_explicit else call.kernels
        return lower(functools.partial(kernels, target, batch_rank))

    def lower_plainly() -> Lowered:
        if operation.IS_COMPOSITE:
            return lower_kernels(None)
        # JAX refuses to export the plugin's calls, and they have no batched form.
        variant = None if is_exported or batch_rank else operation.with_plugin_calls()
        if variant and uses_plugin_norms(call.request, platform):
            return lower(functools.partial(reference, call.of(variant)))
        return lower(functools.partial(reference, call))

    # A tangent runs as plain JAX, so its types are no obstacle to any backend.
    is_tangent = isinstance(call.stage, Tangent)
    arrays = [] if is_tangent else [*types, *ctx.avals_out]
    named = (
        check_named(call.request, platform, arrays) if isinstance(call.request, Backend) else None
    )
    # With an empty array there is nothing to launch, and the results are constants.
    is_empty = any(0 in aval.shape for aval in types)
    if is_tangent or is_empty or (is_explicit and not call.fits_shards(batch_rank, types)):
        return lower(functools.partial(reference, call))
    backend = (
        named
        if call.request
        else automatic_backend(operation.name, platform, arrays, batch_rank, is_exported)
    )
    if backend is None:
        return lower_plainly()
    if not is_exported:
        backend = backend.tailored()
    if not backend.is_plugin:
        forward_flops, backward_flops = operation.FLOPS
        is_forward = isinstance(call.stage, Forward)
        declare_cost(ctx, arrays, forward_flops if is_forward else backward_flops)
    return lower_on_backend(operation.name, backend, call.request, lower_kernels, lower_plainly)
