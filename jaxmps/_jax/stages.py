"""What each primitive of derivatives.py computes, and the choice of kernels or plain JAX for it.

In every pytree here, a zero tangent or cotangent is None.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.tree_util import PyTreeDef

from .._backends.backend import Backend
from .._backends.choice import Request, check_named, lower_on_backend, uses_plugin_norms
from .._backends.ffi import CPU
from .._backends.mps import MPS
from .._policy import automatic_backend
from .arrays import Pytree, Tree
from .operation import Inputs, Operation, Outputs, Saved, Target
from .partition import batch_spec, item_types, on_shards, split_as
from .primitive import Lowered, batch_shape, map_items, operand_types
from .sharding import (
    Typed,
    call_with_auto_axes,
    mesh_of,
    shard_count,
    sharded_like,
    spec_of,
    vary_together,
)
from .workarounds import declare_cost

Results = TypeVar("Results")
_Mask = TypeVar("_Mask")  # a pytree of any kind


def only_where(mask: _Mask, tree: Tree) -> Tree:
    """The tree with None wherever `mask`, a pytree prefix of it, has None or False."""
    return jax.tree.map(
        lambda flag, x: None if flag is None or flag is False else x, mask, tree, is_leaf=_is_none
    )


def overlay(base: Tree, changes: Tree) -> Tree:
    """The leaves of `changes`, and those of `base` wherever `changes` has None."""
    return jax.tree.map(
        lambda new, old: old if new is None else new, changes, base, is_leaf=_is_none
    )


def _is_none(node: Pytree[jax.Array]) -> bool:
    return node is None


def _floating(tree: Tree) -> Tree:
    return jax.tree.map(lambda y: y if jnp.issubdtype(y.dtype, jnp.inexact) else None, tree)


@functools.lru_cache(maxsize=4096)
def _reference_types(
    operation: Operation[Inputs, Outputs, Saved], inputs: Inputs
) -> tuple[Outputs, Saved]:
    """Every stage's types follow from these. Tracing the derivatives would take longer."""
    bare = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
    types = jax.eval_shape(operation.reference, bare)
    if not (mesh := mesh_of(inputs)).explicit_axes:
        return types
    return split_as(operation.partition(inputs)[1:3], types, mesh)


@dataclasses.dataclass(frozen=True)
class Stage(abc.ABC, Generic[Inputs, Outputs, Saved, Results]):
    """The static parameter of a primitive. Its arguments always start with the inputs."""

    operation: Operation[Inputs, Outputs, Saved]
    request: Request
    # The structure of the arguments, whose leaves are the primitive's operands. Binding sets it.
    structure: PyTreeDef = dataclasses.field(default=jax.tree.structure(()), kw_only=True)

    @abc.abstractmethod
    def types(self, inputs: Inputs) -> Results:
        """The shapes, dtypes and shardings of one item's results, given those of its inputs."""

    def item_inputs(self, batch_rank: int, operands: Sequence[Typed]) -> Inputs:
        return jax.tree.unflatten(self.structure, item_types(operands, batch_rank))[0]

    def item_results(self, batch_rank: int, operands: Sequence[Typed]) -> Results:
        return self.types(self.item_inputs(batch_rank, operands))

    def on_items(
        self, function: Callable[..., Tree], batch_rank: int, *operands: jax.Array
    ) -> Tree:
        """Calls the function with the arguments of each item."""
        return map_items(
            lambda *item: function(*jax.tree.unflatten(self.structure, item)), batch_rank, *operands
        )

    def floating_outputs(self, inputs: Inputs, saved: Saved, changes: Inputs) -> Outputs:
        """The function of `changes` that JAX differentiates when no kernels run."""
        outputs = self.operation.resume(overlay(inputs, changes), saved)
        return vary_together((_floating(outputs), inputs))[0]


@dataclasses.dataclass(frozen=True)
class Forward(Stage[Inputs, Outputs, Saved, tuple[Outputs, Saved]]):
    save: bool

    def _kept(self, results: tuple[Outputs, Saved]) -> tuple[Outputs, Saved]:
        return only_where((True, self.save), results)

    def types(self, inputs: Inputs) -> tuple[Outputs, Saved]:
        return self._kept(_reference_types(self.operation, inputs))

    def reference(self, inputs: Inputs) -> tuple[Outputs, Saved]:
        return self._kept(self.operation.reference(inputs))

    def kernels(self, target: Target, inputs: Inputs) -> tuple[Outputs, Saved]:
        return self._kept(self.operation.forward(target, inputs, self.save))


class Tangent(Stage[Inputs, Outputs, Saved, Outputs]):
    def types(self, inputs: Inputs) -> Outputs:
        return _floating(_reference_types(self.operation, inputs)[0])

    def reference(self, inputs: Inputs, saved: Saved, tangents: Inputs) -> Outputs:
        function = functools.partial(self.floating_outputs, inputs, saved)
        return jax.jvp(function, (only_where(tangents, inputs),), (tangents,))[1]


@dataclasses.dataclass(frozen=True)
class Backward(Stage[Inputs, Outputs, Saved, Inputs]):
    wanted: frozenset[str]  # the inputs whose gradients it returns

    def _only_wanted(self, inputs: Inputs, values: Mapping[str, jax.Array]) -> Inputs:
        return inputs._make(values[n] if n in self.wanted else None for n in inputs._fields)

    def types(self, inputs: Inputs) -> Inputs:
        return self._only_wanted(inputs, inputs._asdict())

    def reference(self, inputs: Inputs, saved: Saved, cotangents: Outputs) -> Inputs:
        def function(changes: Inputs) -> Outputs:
            return only_where(cotangents, self.floating_outputs(inputs, saved, changes))

        return jax.vjp(function, self._only_wanted(inputs, inputs._asdict()))[1](cotangents)[0]

    def kernels(self, target: Target, inputs: Inputs, saved: Saved, cotangents: Outputs) -> Inputs:
        found = self.operation.backward(target, inputs, saved, cotangents, self.wanted)
        return self._only_wanted(inputs, found)


AnyStage = Forward | Tangent | Backward


def _run_kernels(
    stage: Forward | Backward, target: Target, batch_rank: int, *operands: jax.Array
) -> Pytree[jax.Array]:
    target = functools.reduce(Target.mapped, batch_shape(operands, batch_rank), target)
    return stage.on_items(functools.partial(stage.kernels, target), batch_rank, *operands)


def _run_kernels_on_shards(
    stage: Forward | Backward, target: Target, batch_rank: int, *operands: jax.Array
) -> Pytree[jax.Array]:
    mesh, batch = mesh_of(operands), batch_spec(operands, batch_rank)
    given = jax.tree.unflatten(stage.structure, item_types(operands, batch_rank))
    inputs, outputs, saved, across, *_ = stage.operation.partition(given[0])
    arguments = split_as((inputs, saved, outputs)[: len(given)], given, mesh)
    in_specs, out_specs = (
        [batch + spec_of(x) for x in jax.tree.leaves(types)]
        for types in (arguments, stage.types(arguments[0]))
    )
    local = dataclasses.replace(
        target,
        devices=target.devices // shard_count(mesh, mesh.explicit_axes),
        across=tuple(name for name in across if mesh.shape[name] > 1),
    )
    function = functools.partial(_run_kernels, stage, local, batch_rank)
    return on_shards(function, operands, in_specs, out_specs, across)


def _fits_shards(stage: Forward | Backward, batch_rank: int, types: Sequence[Typed]) -> bool:
    partition = stage.operation.partition(stage.item_inputs(batch_rank, types))
    needs_reference = isinstance(stage, Backward) and stage.wanted & partition.plain_gradients
    return partition.kernels_fit and not needs_reference


def automatic_devices(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices XLA may spread a call over; shard_map's own axes are already split."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return math.prod(sizes[name] for name in sizes if name not in context.manual_axes)
    return context.num_devices


def auto_mesh_size(ctx: mlir.LoweringRuleContext) -> int:
    """Like `automatic_devices`, but without the explicit axes, whose splits the types show."""
    mesh = mesh_of(operand_types(ctx))
    return automatic_devices(ctx) // shard_count(mesh, mesh.explicit_axes)


def lower_stage(
    ctx: mlir.LoweringRuleContext,
    *operands: mlir.ir.Value,
    stage: AnyStage,
    batch_rank: int,
    platform: str | None,
) -> Lowered:
    operation, request, types = stage.operation, stage.request, operand_types(ctx)
    is_explicit = bool(mesh_of(types).explicit_axes)
    is_exported = ctx.module_context.lowering_parameters.for_export

    def lower(function: Callable[..., Pytree[jax.Array]]) -> Lowered:
        def run(*leaves: jax.Array) -> list[jax.Array]:
            pairs = zip(jax.tree.leaves(function(*leaves)), ctx.avals_out, strict=True)
            return [sharded_like(result.astype(aval.dtype), aval) for result, aval in pairs]

        return mlir.lower_fun(run)(ctx, *operands)

    def lower_reference(stage: AnyStage) -> Lowered:
        def run(leaves: Sequence[jax.Array]) -> list[jax.Array]:
            return jax.tree.leaves(stage.on_items(stage.reference, batch_rank, *leaves))

        return lower(lambda *leaves: call_with_auto_axes(run, leaves, ctx.avals_out))

    # A tangent runs as plain JAX, so its types are no obstacle to any backend.
    arrays = [] if isinstance(stage, Tangent) else [*types, *ctx.avals_out]
    named = check_named(request, platform, arrays) if isinstance(request, Backend) else None
    # With an empty array there is nothing to launch, and the results are constants.
    if isinstance(stage, Tangent) or any(0 in aval.shape for aval in types):
        return lower_reference(stage)
    if is_explicit and not _fits_shards(stage, batch_rank, types):
        return lower_reference(stage)

    def lower_kernels(backend: Backend | None) -> Lowered:
        on_cpu, on_plugin = platform == CPU.platform, platform == MPS.platform
        target = Target(backend, automatic_devices(ctx), is_on_cpu=on_cpu, is_on_plugin=on_plugin)
        run = _run_kernels_on_shards if is_explicit else _run_kernels
        return lower(functools.partial(run, stage, target, batch_rank))

    def lower_plainly() -> Lowered:
        if operation.IS_COMPOSITE:
            return lower_kernels(None)
        is_differentiated = not isinstance(stage, Forward) or stage.save
        variant = operation.with_plugin_calls(batch_rank > 0, is_differentiated)
        # JAX refuses to export the plugin's calls.
        if variant and not is_exported and uses_plugin_norms(request, platform):
            return lower_reference(dataclasses.replace(stage, operation=variant))
        return lower_reference(stage)

    backend = named
    if request is None:
        devices = auto_mesh_size(ctx)
        backend = automatic_backend(
            operation.name, platform, arrays, batch_rank, is_exported, devices
        )
    if backend is None:
        return lower_plainly()
    if not is_exported:
        backend = backend.tailored()
    if not backend.is_plugin:
        forward_flops, backward_flops = operation.FLOPS
        declare_cost(ctx, arrays, forward_flops if isinstance(stage, Forward) else backward_flops)
    return lower_on_backend(operation.name, backend, request, lower_kernels, lower_plainly)
