"""Chooses what runs a stage, once the platform and the devices are known."""

import functools
import math
from collections.abc import Callable

import jax
from jax.interpreters import mlir

from .._backends.backend import Backend
from .._backends.choice import check_named, lower_on_backend, uses_plugin_norms
from .._backends.cpu import CPU
from .._backends.mps import MPS
from .._policy import automatic_backend
from .primitive import Lowered, operand_types
from .sharding import call_with_auto_axes, mesh_of, sharded_like
from .stages import Forward, StageCall, Tangent
from .target import Target
from .workarounds import declare_cost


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
