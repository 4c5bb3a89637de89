"""Code that only steers a compiler or a tool, and computes nothing.

tests/_jax/test_workarounds.py shows what goes wrong without each workaround. When one of those
tests finds that nothing does any more, the workaround can go.
"""

import functools
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad, mlir

from .._backends.ffi import CPU
from .._backends.mps import MPS
from .arrays import Tree
from .primitive import (
    Lowered,
    define_batching,
    define_elementwise_batching,
    lower_by_platform,
    new_primitive,
    operand_types,
)
from .sharding import take

# Barriers: identities that keep a compiler from one kind of optimisation.

_barrier_p = new_primitive("jaxmps_barrier")


def simplification_barrier(x: jax.Array, beside: jax.Array | None = None) -> jax.Array:
    """Hides x from XLA's algebraic simplifier.

    That would gather constants, turning (1 - y) + 1e-8 into 1 - y, and would turn (a / b) / b into
    a / (b * b). A broadcast x is hidden more cheaply `beside` a full array of its shape, but is
    then wrong wherever that array is NaN.
    """
    return _barrier_p.bind(x, *([] if beside is None else [beside]), against="simplification")[0]


def fusion_barrier(tangent: jax.Array) -> jax.Array:
    """Wraps a tangent so that the backward pass keeps a multiplication apart from its reduction.

    On a CPU, XLA would fuse the two into one long chain of additions, and lose the fifth digit.
    """
    return _barrier_p.bind(tangent, against="fusion")[0]


def cse_barrier(x: jax.Array, uses: int = 1) -> jax.Array:
    """Hides a small x from CSE, which would merge this use with that many earlier `uses`.

    MLX then recomputes what follows from x, where it would store a full-size temporary.
    """
    return cse_barrier(_barrier_p.bind(x, against="cse")[0], uses - 1) if uses else x


def widening_barrier(x: jax.Array) -> jax.Array:
    """Keeps the rounding of x, which XLA may skip if a conversion to a wider type follows."""
    return _barrier_p.bind(x, against="widening")[0]


def _barrier(*operands: jax.Array, against: str, platform: str | None) -> list[jax.Array]:
    x, compared, is_on_cpu = operands[0], operands[-1], platform == CPU.platform
    if against == "widening":
        # MLX skips no rounding, and jax-mps would make `reduce_precision` of many unfused steps.
        if platform == MPS.platform:
            return [x]
        if x.dtype == jnp.bfloat16:
            info = jnp.finfo(x.dtype)
            return [lax.reduce_precision(x, info.nexp, info.nmant)]
        against = "simplification"
    if against == ("cse" if is_on_cpu else "fusion"):
        return [x]
    # A select works on every platform, but can slow a CPU's loop threefold. On a CPU, XLA's own
    # barrier is better, since XLA removes it after simplification and before fusion.
    if is_on_cpu and against == "simplification":
        return [lax.optimization_barrier(x)]
    return [jnp.where(compared == compared, x, -x)]


def _lower_barrier(
    ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, against: str, platform: str | None
) -> Lowered:
    rule = functools.partial(_barrier, against=against, platform=platform)
    return mlir.lower_fun(rule)(ctx, *operands)


def _barrier_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | ad.Zero], against: str
) -> tuple[list[jax.Array], Sequence[jax.Array | ad.Zero]]:
    """The barrier is linear in x, and ignores the array beside it."""
    tangent = tangents[:1]
    if not isinstance(tangents[0], ad.Zero):
        tangent = _barrier_p.bind(*tangent, against=against)
    return _barrier_p.bind(*primals, against=against), tangent


_barrier_p.def_abstract_eval(lambda x, *_, against: [x])
ad.deflinear2(_barrier_p, lambda cotangents, _, **kind: _barrier_p.bind(*cotangents, **kind))
ad.primitive_jvps[_barrier_p] = _barrier_jvp
define_elementwise_batching(_barrier_p)
lower_by_platform(_barrier_p, _lower_barrier)

# Dead code, for tools that understand only JAX's own primitives. XLA removes it.


def show_to_checkify(results: Tree) -> Tree:
    """checkify looks for NaN only after JAX's own arithmetic, so each result is multiplied by 1."""
    jax.tree.map(lambda y: y * 1 if jnp.issubdtype(y.dtype, jnp.floating) else y, results)
    return results


def checked_indices(labels: jax.Array, classes: int, ignore_index: int | None) -> jax.Array:
    """checkify checks only the indices of gathers, so the class indices pass through one."""
    if classes == 0:
        return labels
    used = labels if ignore_index is None else jnp.where(labels == ignore_index, 0, labels)
    return labels + 0 * take(jnp.zeros(classes, jnp.int32), used)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _jaxmps_cost_estimate(elements: int, dtype: np.dtype, flops: int) -> jax.Array:
    def step(total: jax.Array, element: jax.Array) -> jax.Array:
        return functools.reduce(lax.sub, [element] * flops, total)

    return lax.reduce(jnp.zeros(elements, dtype), np.zeros((), dtype), step, [0])


def declare_cost(ctx: mlir.LoweringRuleContext, arrays: Sequence[ShapedArray], flops: int) -> None:
    """Makes a kernel's work count in `Lowered.cost_analysis()`.

    XLA counts -1 for every custom call, so an unused function with about the same work is called
    beside it. `flops` is for each element of the largest array, which counts as moved twice.
    """
    if ctx.module_context.lowering_parameters.for_export:
        return
    floats = [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    largest = max(floats, key=lambda array: math.prod(array.shape))
    estimate = functools.partial(
        _jaxmps_cost_estimate, math.prod(largest.shape), largest.dtype, flops
    )
    alone = ctx.replace(avals_in=[], avals_out=[ShapedArray((), largest.dtype)])
    mlir.lower_fun(estimate, multiple_results=False)(alone)


# Annotations for Shardy, XLA's partitioner, written as text. JAX's functions for them need a mesh,
# and a call on an Auto mesh does not know which mesh it is on.


def uses_shardy() -> bool:
    return bool(jax.config.jax_use_shardy_partitioner)  # type: ignore[attr-defined]


def _factor_name(index: int) -> str:
    """Shardy calls its factors i to z, then z_1, z_2 and so on."""
    return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"


def sharding_rule(
    operands: Sequence[ShapedArray], results: Sequence[ShapedArray], batch: tuple[int, ...]
) -> mlir.ir.Attribute:
    """Says that a custom call's batch axes may be split and that no other axis may."""
    sizes = [size for size in batch if size != 1]
    shared = len(sizes)

    def factor(axis: int, size: int) -> str:
        # A shared operand gets the batch's factors too, although it has fewer copies. If two
        # operands were left unsplit, Shardy would split none.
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
    """Forbids XLA to shard the array along those axes, and leaves the other axes to it."""
    whole = frozenset(axis % array.ndim for axis in axes)
    return _keep_whole_p.bind(array, whole=whole)[0] if uses_shardy() else array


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
