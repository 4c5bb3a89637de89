"""Tells XLA's partitioner what JAX has no words for without a mesh, which a call may not know."""

import functools
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import mlir

from .primitive import Lowered, define_batching, new_primitive, operand_types


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _jaxmps_cost_estimate(elements: int, dtype: np.dtype, flops: int) -> jax.Array:
    def step(total: jax.Array, element: jax.Array) -> jax.Array:
        return functools.reduce(lax.sub, [element] * flops, total)

    return lax.reduce(jnp.zeros(elements, dtype), np.zeros((), dtype), step, [0])


def declare_cost(ctx: mlir.LoweringRuleContext, arrays: Sequence[ShapedArray], flops: int) -> None:
    """`flops` is for each element of the largest array, which counts as read and written once."""
    if ctx.module_context.lowering_parameters.for_export:
        return
    floats = [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    largest = max(floats, key=lambda array: math.prod(array.shape))
    estimate = functools.partial(
        _jaxmps_cost_estimate, math.prod(largest.shape), largest.dtype, flops
    )
    alone = ctx.replace(avals_in=[], avals_out=[ShapedArray((), largest.dtype)])
    mlir.lower_fun(estimate, multiple_results=False)(alone)


def is_in_use() -> bool:
    return bool(jax.config.jax_use_shardy_partitioner)  # type: ignore[attr-defined]


def _factor_name(index: int) -> str:
    """Shardy calls its factors i to z, then z_1, z_2 and so on."""
    return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"


def sharding_rule(
    operands: Sequence[ShapedArray], results: Sequence[ShapedArray], batch: tuple[int, ...]
) -> mlir.ir.Attribute:
    """Says that the batch axes may be split and that no other axis may."""
    sizes = [size for size in batch if size != 1]
    shared = len(sizes)

    def factor(axis: int, size: int) -> str:
        # Also for a shared operand's fewer copies. If two operands stayed whole, all would.
        if axis < len(batch) and batch[axis] != 1:
            return _factor_name(axis - batch[:axis].count(1))
        sizes.append(size)
        return _factor_name(len(sizes) - 1)

    def factors(aval: ShapedArray) -> str:
        return f"[{', '.join(factor(axis, size) for axis, size in enumerate(aval.shape))}]"

    mapping = f"({', '.join(map(factors, operands))})->({', '.join(map(factors, results))})"
    extents = ", ".join(f"{_factor_name(i)}={size}" for i, size in enumerate(sizes))
    whole = ", ".join(map(_factor_name, range(shared, len(sizes))))
    replication = f" need_replication={{{whole}}}" if whole else ""
    return mlir.ir.Attribute.parse(
        f"#sdy.op_sharding_rule<{mapping} {{{extents}}}{replication}, custom>"
    )


_keep_whole_p = new_primitive("jaxmps_keep_whole")
_keep_whole_p.def_abstract_eval(lambda array, whole: [array])


def keep_whole(array: jax.Array, axes: Iterable[int]) -> jax.Array:
    """The array, not sharded along those axes. The others are left to XLA."""
    whole = frozenset(axis % array.ndim for axis in axes)
    return _keep_whole_p.bind(array, whole=whole)[0] if is_in_use() else array


def _batch_keep_whole(
    operands: Sequence[jax.Array], mapped: Sequence[int], whole: frozenset[int]
) -> list[jax.Array]:
    return [keep_whole(jnp.moveaxis(operands[0], mapped[0], 0), (axis + 1 for axis in whole))]


def _lower_keep_whole(
    ctx: mlir.LoweringRuleContext, array: mlir.ir.Value, whole: frozenset[int]
) -> Lowered:
    # An empty mesh stands for whichever the array's neighbours have.
    rank = operand_types(ctx)[0].ndim
    dimensions = ", ".join("{}" if axis in whole else "{?}" for axis in range(rank))
    sharding = mlir.ir.Attribute.parse(f"#sdy.sharding<mesh<[]>, [{dimensions}]>")
    return mlir.ir.Operation.create(
        "sdy.sharding_constraint", [array.type], [array], dict(sharding=sharding)
    ).results


define_batching(_keep_whole_p, _batch_keep_whole)
mlir.register_lowering(_keep_whole_p, _lower_keep_whole)
