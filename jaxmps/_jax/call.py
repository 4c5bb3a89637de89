"""Runs a plan on JAX arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.typing import DTypeLike

from .._plan.builder import PlanBuilder
from .._plan.geometry.setting import Setting
from .._plan.plan import Buffer, Plan
from .custom_call import PlanSite
from .primitive import Lowered, batch_shape, batched_primitive, operand_types, result_type
from .target import Target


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
