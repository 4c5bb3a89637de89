"""Runs a plan on JAX arrays, as custom calls whose batch axes XLA may split."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.typing import DTypeLike

from .._backends.backend import CallContext
from .._plan.builder import PlanBuilder
from .._plan.device import Setting, is_static
from .._plan.plan import Buffer, Plan
from .arrays import Pytree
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
class BatchedCall(CallContext):
    """Emits a plan's custom call in a form that lets XLA split the batch axes among devices.

    `interleaved` avoids a copy when `Pieces` has cut several axes. Say that x, of shape (B, L, C),
    is cut into m by n blocks of b by l rows, so that `interleaved` is (b, l). The call's operand
    has shape (m, n, b * l, C), which would take a transposition of x. We undo that and pass
    (m, b, n, l, C), which is x's own memory, and XLA may split m and n. A kernel then takes b * l
    consecutive rows for an item, and not a block. That is as good, since it treats all rows alike.
    """

    devices: int  # that XLA may spread the call over
    interleaved: tuple[int, ...] = ()

    @property
    def is_partitioned(self) -> bool:
        return self.devices > 1 and bool(self.batch) and is_static(self.batch)

    @property
    def shared_batch(self) -> tuple[int, ...]:
        """The batch axes of an operand that all items share. Each device needs its own copy."""
        return tuple(min(size, self.devices) if self.is_partitioned else 1 for size in self.batch)

    @property
    def _block_axes(self) -> tuple[range, range]:
        """The positions of b and l: first in (m, n, b, l), and then in (m, b, n, l)."""
        rank, count = len(self.batch), len(self.interleaved)
        return range(rank, rank + count), range(rank - count + 1, rank + count, 2)

    def _interleave(self, array: jax.Array) -> jax.Array:
        batch, item = array.shape[: len(self.batch)], array.shape[len(self.batch) :]
        block = (1,) * len(self.interleaved)
        if item[:1] == (math.prod(self.interleaved),):
            block, item = self.interleaved, item[1:]
        moved = jnp.moveaxis(array.reshape(batch + block + item), *self._block_axes)
        # The partitioner would treat an operand that has only batch axes as replicated.
        return moved if item else moved[..., None]

    def _gather_blocks(self, array: jax.Array, item: tuple[int, ...]) -> jax.Array:
        """Undoes `_interleave`. XLA cancels this transposition against that of `Pieces.join`."""
        if not self.interleaved:
            return array.reshape(self.batch + item)
        if item in [(), (math.prod(self.interleaved),)]:
            array = array[..., 0]
        return jnp.moveaxis(array, *self._block_axes[::-1]).reshape(self.batch + item)

    def custom_call(
        self, target: str, plan: Plan, text: str, operands: Sequence[jax.Array], whole_buffers: bool
    ) -> list[jax.Array]:
        batch, inner = self.batch, self._block_axes[1]
        if not self.interleaved and not self.is_partitioned:
            # XLA gives an inner axis of size 1 another layout, and copies bfloat16 to restore it.
            ones = tuple(axis for axis, size in enumerate(batch) if size == 1)
            operands = [x.squeeze(ones) for x in operands]
            batch = tuple(size for size in batch if size != 1)
        types = [jax.ShapeDtypeStruct(batch + r.shape, r.dtype) for r in plan.results]
        if self.interleaved:
            # XLA could otherwise split a block, if an axis were sharded unevenly.
            operands = [keep_whole(self._interleave(x), inner) for x in operands]
            types = jax.eval_shape(lambda types: [*map(self._interleave, types)], types)
            leading = enumerate(types[0].shape[: inner.stop])
            batch = tuple(1 if axis in inner else size for axis, size in leading)
        inputs = [buffer.name for buffer in plan.inputs]
        aliases = [(inputs.index(b.aliases), i) for i, b in enumerate(plan.results) if b.aliases]
        split_batch = batch if self.is_partitioned else ()
        call = _CustomCall(target, text, split_batch, tuple(types), tuple(aliases))
        # Each array gets its own barrier, since XLA can see through a barrier on a tuple.
        barrier = lax.optimization_barrier if whole_buffers else lambda array: array
        found = map(barrier, _custom_call_p.bind(*map(barrier, operands), call=call))
        return [self._gather_blocks(x, r.shape) for x, r in zip(found, plan.results, strict=True)]


class _CustomCall(NamedTuple):
    target: str
    plan_text: str
    batch: tuple[int, ...]  # the leading axes that XLA may split
    results: tuple[jax.ShapeDtypeStruct, ...]
    aliases: tuple[tuple[int, int], ...]  # an operand's number, and the result's that reuses it


_custom_call_p = new_primitive("jaxmps_custom_call")


@_custom_call_p.def_abstract_eval
def _custom_call_types(*operands: ShapedArray, call: _CustomCall) -> list[ShapedArray]:
    return [result_type(operands, r.shape, r.dtype) for r in call.results]


def _lower_custom_call(
    ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, call: _CustomCall
) -> Lowered:
    extra = {}
    if batch := call.batch:
        # The partitioner needs both attributes, as it does for JAX's own linear algebra.
        extra = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(len(batch))}),
            "sdy.sharding_rule": sharding_rule(operand_types(ctx), ctx.avals_out, batch),
        }
    rule = jax.ffi.ffi_lowering(
        call.target, extra_attributes=extra, operand_output_aliases=dict(call.aliases)
    )
    return rule(ctx, *operands, plan=call.plan_text)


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
        """Makes the array an input of the plan, and returns its buffer."""
        buffer = self.input(name, array.shape, array.dtype)
        self._arrays[buffer.name] = array
        return buffer

    def operands(self, arrays: Mapping[str, jax.Array | None]) -> dict[str, Buffer]:
        """Calls `operand` for each array that is not None."""
        return {name: self.operand(name, x) for name, x in arrays.items() if x is not None}

    @overload
    def run(self, wanted: Mapping[str, Buffer | None]) -> dict[str, jax.Array]: ...
    @overload
    def run(self, wanted: list[Buffer]) -> list[jax.Array]: ...
    @overload
    def run(self, wanted: tuple[Pytree[Buffer], ...]) -> tuple: ...
    def run(self, wanted: Pytree[Buffer]) -> Pytree[jax.Array]:
        """Runs the plan, and returns the pytree `wanted` with arrays in place of its buffers."""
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
    call = BatchedCall(batch, is_exported, target.devices, target.interleaved)
    pairs = zip(plan.inputs, operand_types(ctx), strict=True)
    plan = plan.sharing([b.name for b, aval in pairs if aval.shape[:batch_rank] == ones != batch])

    def emit(*arrays: jax.Array) -> list[jax.Array]:
        operands = [
            jnp.broadcast_to(array, (*(call.shared_batch if b.shared else batch), *b.shape))
            for b, array in zip(plan.inputs, arrays, strict=True)
        ]
        return target.kernel_backend.emit(plan, operands, call)

    return mlir.lower_fun(emit)(ctx, *operands)


mlir.register_lowering(_plan_p, _lower)
