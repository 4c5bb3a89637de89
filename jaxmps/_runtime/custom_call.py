"""The custom call that runs one plan."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from .backends import prepare
from .exports import with_texts
from .native import target_name
from .primitive import batched_primitive, result_type
from .target import Target

_call_p = batched_primitive("jaxmps_call")


def custom_call(
    target: Target,
    plan: str,
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    prepare(target.backend, plan)
    return _call_p.bind(*operands, target=target, plan=plan, results=tuple(results), batch_rank=0)


@_call_p.def_abstract_eval
def _result_types(*operands: Any, results: Any, batch_rank: int, **_: Any) -> list[Any]:
    batch = operands[0].shape[:batch_rank]
    return [result_type(operands, (*batch, *r.shape), r.dtype) for r in results]


def _factor_name(index: int) -> str:
    """Shardy calls its factors i to z, then z_1, z_2 and so on."""
    return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any], batch_rank: int) -> Any:
    """Tells Shardy that the batch axes may be split and that no other axis may."""
    sizes = list(operands[0].shape[:batch_rank])

    def factors(aval: Any) -> str:
        own = range(len(sizes), len(sizes) + aval.ndim - batch_rank)
        sizes.extend(aval.shape[batch_rank:])
        return f"[{', '.join(map(_factor_name, [*range(batch_rank), *own]))}]"

    mapping = f"({', '.join(map(factors, operands))})->({', '.join(map(factors, results))})"
    extents = ", ".join(f"{_factor_name(i)}={size}" for i, size in enumerate(sizes))
    whole = ", ".join(map(_factor_name, range(batch_rank, len(sizes))))
    replication = f" need_replication={{{whole}}}" if whole else ""
    return mlir.ir.Attribute.parse(
        f"#sdy.op_sharding_rule<{mapping} {{{extents}}}{replication}, custom>"
    )


def _lower(ctx: Any, *operands: Any, target: Target, plan: str, batch_rank: int, **_: Any) -> Any:
    attributes = {}
    static = all(isinstance(size, int) for size in ctx.avals_in[0].shape)
    if target.devices > 1 and batch_rank > 0 and static:
        # The partitioner needs both, as for JAX's own linear algebra.
        attributes = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(batch_rank)}),
            "sdy.sharding_rule": _sharding_rule(ctx.avals_in, ctx.avals_out, batch_rank),
        }
    if ctx.module_context.lowering_parameters.for_export:
        plan = with_texts(target.backend, plan)
    rule = jax.ffi.ffi_lowering(target_name(target.backend), extra_attributes=attributes)
    return rule(ctx, *operands, plan=plan)


mlir.register_lowering(_call_p, _lower)
