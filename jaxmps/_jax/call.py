"""Runs a plan on JAX arrays, as custom calls whose batch axes XLA may split."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.typing import DTypeLike

from .._plan.builder import PlanBuilder
from .._plan.device import Setting
from .._plan.plan import Buffer, Plan
from .arrays import is_static
from .operation import Target
from .primitive import (
    Lowered,
    batch_shape,
    batched_primitive,
    new_primitive,
    operand_types,
    result_type,
)
from .workarounds import keep_whole, sharding_rule


@dataclasses.dataclass(frozen=True)
class PlanSite:
    """The `CallSite` that backends are given."""

    batch: tuple[int, ...]
    devices: int  # that XLA may spread the call over
    is_exported: bool
    # If an item is a block of rows that was cut from several axes, the last batch axes count the
    # blocks along those, and these are a block's sizes. Gathering each block would be a copy. But
    # the kernels treat all rows alike, so any run of as many rows will do for an item: every buffer
    # whose first axis is the rows is passed in the order that it had before the cut.
    interleaved: tuple[int, ...] = ()

    @property
    def is_partitioned(self) -> bool:
        is_fixed = is_static(self.batch)
        return self.devices > 1 and bool(self.batch) and is_fixed

    @property
    def shared_batch(self) -> tuple[int, ...]:
        """The batch axes of a shared operand. XLA splits them too, so each device needs a copy."""
        return tuple(min(size, self.devices) if self.is_partitioned else 1 for size in self.batch)

    @property
    def _block_axes(self) -> tuple[range, range]:
        """Where a block's axes are: after the batch axes, or each after the one that counts it."""
        rank, count = len(self.batch), len(self.interleaved)
        return range(rank, rank + count), range(rank - count + 1, rank + count, 2)

    def _interleave(self, array: jax.Array) -> jax.Array:
        batch, item = array.shape[: len(self.batch)], array.shape[len(self.batch) :]
        block = (1,) * len(self.interleaved)
        if item[:1] == (math.prod(self.interleaved),):
            block, item = self.interleaved, item[1:]
        woven = jnp.moveaxis(array.reshape(batch + block + item), *self._block_axes)
        # The partitioner takes an operand that has only batch axes for a replicated one.
        return woven if item else woven[..., None]

    def _gather_blocks(self, array: jax.Array, item: tuple[int, ...]) -> jax.Array:
        """Undoes `_interleave`. XLA cancels this transposition against that of `Pieces.join`."""
        if not self.interleaved:
            return array.reshape(self.batch + item)
        if item in [(), (math.prod(self.interleaved),)]:
            array = array[..., 0]
        return jnp.moveaxis(array, *self._block_axes[::-1]).reshape(self.batch + item)

    def custom_call(
        self,
        target: str,
        operands: Sequence[jax.Array],
        results: Sequence[Buffer],
        aliases: Mapping[int, int],
        whole_buffers: bool,
        **attributes: str,
    ) -> list[jax.Array]:
        types = [jax.ShapeDtypeStruct(self.batch + r.shape, r.dtype) for r in results]
        batch, woven = self.batch, self._block_axes[1]
        if self.interleaved:
            # XLA could split a block if an axis were sharded unevenly.
            operands = [keep_whole(self._interleave(x), woven) for x in operands]
            types = jax.eval_shape(lambda types: [*map(self._interleave, types)], types)
            batch = tuple(
                1 if i in woven else n for i, n in enumerate(types[0].shape[: woven.stop])
            )
        elif not self.is_partitioned:
            # XLA gives an inner axis of size 1 another layout, and copies bfloat16 to restore it.
            ones = tuple(axis for axis, size in enumerate(batch) if size == 1)
            operands = [x.squeeze(ones) for x in operands]
            kept = tuple(size for size in batch if size != 1)
            types = [jax.ShapeDtypeStruct(kept + r.shape, r.dtype) for r in results]
        call = _CustomCall(
            target,
            batch if self.is_partitioned else None,
            tuple(types),
            tuple(aliases.items()),
            tuple(attributes.items()),
        )
        # One barrier for each array: XLA can see through a barrier on a tuple.
        apart = lax.optimization_barrier if whole_buffers else lambda array: array
        found = map(apart, _custom_call_p.bind(*map(apart, operands), call=call))
        return [self._gather_blocks(x, r.shape) for x, r in zip(found, results, strict=True)]


@dataclasses.dataclass(frozen=True)
class _CustomCall:
    target: str
    batch: tuple[int, ...] | None  # if XLA may split those axes
    results: tuple[jax.ShapeDtypeStruct, ...]
    aliases: tuple[tuple[int, int], ...]
    attributes: tuple[tuple[str, str], ...]


_custom_call_p = new_primitive("jaxmps_custom_call")


@_custom_call_p.def_abstract_eval
def _custom_call_types(*operands: ShapedArray, call: _CustomCall) -> list[ShapedArray]:
    return [result_type(operands, r.shape, r.dtype) for r in call.results]


def _lower_custom_call(
    ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, call: _CustomCall
) -> Lowered:
    extra = {}
    if batch := call.batch:
        # The partitioner needs both, as for JAX's own linear algebra.
        extra = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(len(batch))}),
            "sdy.sharding_rule": sharding_rule(operand_types(ctx), ctx.avals_out, batch),
        }
    rule = jax.ffi.ffi_lowering(
        call.target, extra_attributes=extra, operand_output_aliases=dict(call.aliases)
    )
    return rule(ctx, *operands, **dict(call.attributes))


mlir.register_lowering(_custom_call_p, _lower_custom_call)


class Call(PlanBuilder):
    """Builds a plan around one item's arrays, and runs it."""

    def __init__(self, target: Target, real: DTypeLike) -> None:
        super().__init__(
            Setting(target.kernel_backend.device, np.dtype(real), target.items_per_device)
        )
        self.target = target
        self._arrays: dict[str, jax.Array] = {}

    def operand(self, name: str, array: jax.Array) -> Buffer:
        """The input that holds the array."""
        buffer = self.input(name, array.shape, array.dtype)
        self._arrays[buffer.name] = array
        return buffer

    def operands(self, arrays: Mapping[str, jax.Array | None]) -> dict[str, Buffer]:
        """Those that are None are left out."""
        return {name: self.operand(name, x) for name, x in arrays.items() if x is not None}

    def run(self, wanted: object) -> Any:
        """Returns the pytree `wanted` with arrays in place of its buffers."""
        plan = self.build()
        arrays = run_plan(self.target, plan, [self._arrays[buffer.name] for buffer in plan.inputs])
        return jax.tree.map(dict(zip(plan.results, arrays, strict=True)).get, wanted)


_plan_p = batched_primitive("jaxmps_plan")


def run_plan(target: Target, plan: Plan, operands: Sequence[jax.Array]) -> list[jax.Array]:
    target.kernel_backend.prepare(plan)
    return _plan_p.bind(*operands, target=target, plan=plan, batch_rank=0)


@_plan_p.def_abstract_eval
def _result_types(
    *operands: ShapedArray, target: Target, plan: Plan, batch_rank: int
) -> list[ShapedArray]:
    batch = batch_shape(operands, batch_rank)
    return [result_type(operands, (*batch, *r.shape), r.dtype) for r in plan.results]


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: mlir.ir.Value,
    target: Target,
    plan: Plan,
    batch_rank: int,
) -> Lowered:
    """Only now, with every vmap applied, is it known which operands all items share."""
    batch, ones = batch_shape(operand_types(ctx), batch_rank), (1,) * batch_rank
    is_exported = ctx.module_context.lowering_parameters.for_export
    site = PlanSite(batch, target.devices, is_exported, target.interleaved)
    pairs = zip(plan.inputs, operand_types(ctx), strict=True)
    plan = plan.sharing([b.name for b, aval in pairs if aval.shape[:batch_rank] == ones != batch])

    def emit(*arrays: jax.Array) -> list[jax.Array]:
        operands = [
            jnp.broadcast_to(array, (*(site.shared_batch if b.shared else batch), *b.shape))
            for b, array in zip(plan.inputs, arrays, strict=True)
        ]
        return target.kernel_backend.emit(plan, operands, site)

    return mlir.lower_fun(emit)(ctx, *operands)


mlir.register_lowering(_plan_p, _lower)
