"""What jaxmps's JAX primitives have in common, and how they behave under vmap."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NoReturn, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from .._backends.choice import PLATFORMS
from .sharding import Spec, as_partition_spec, fitted, mesh_of

Shaped = jax.Array | ShapedArray
# What a lowering rule returns.
Lowered = Sequence[mlir.ir.Value | Sequence[mlir.ir.Value]]

_Result = TypeVar("_Result")


class Axis(Protocol):
    """What a batching rule is told of its `vmap`."""

    name: Hashable
    size: int


def result_type(
    operands: Sequence[ShapedArray], shape: Sequence[int], dtype: DTypeLike, spec: Spec = ()
) -> ShapedArray:
    """An abstract array on the operands' mesh that varies, under shard_map, wherever they do."""
    like = max(operands, key=lambda aval: len(aval.manual_axis_type.varying))
    mesh = mesh_of(operands)
    sharding = NamedSharding(mesh, as_partition_spec(fitted(mesh, spec, shape)))
    return like.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def operand_types(ctx: mlir.LoweringRuleContext) -> Sequence[ShapedArray]:
    """JAX allows for other abstract values, but these primitives take only arrays."""
    return cast(Sequence[ShapedArray], ctx.avals_in)


# Given a call's operands and parameters, says what the call was.
Describe = Callable[..., str]


def _invalid_value(results: Sequence[jax.Array]) -> str | None:
    """What JAX's debugging flags forbid, if the results hold it."""
    checks = {"nan": (jax.debug_nans, jnp.isnan), "inf": (jax.debug_infs, jnp.isinf)}
    for name, (flag, test) in checks.items():
        if flag.value and any(test(result).any() for result in results):
            return name
    return None


def refuse_jet(primitive: Primitive) -> None:
    """Without a rule, `jet` raises a bare KeyError."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            "jaxmps has no rules for jax.experimental.jet. Nest jax.jvp in its place. A function "
            "from jaxmps.accelerate works if no jax.jit stands between it and jet."
        )

    jet.jet_rules[primitive] = refuse


def new_primitive(name: str, describe: Describe | None = None) -> Primitive:
    """One with several results, which is compiled when it is called eagerly."""
    primitive = Primitive(name)
    primitive.multiple_results = True

    @functools.lru_cache(maxsize=1024)
    def compiled(**params: Hashable) -> Callable[..., list[jax.Array]]:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run_eagerly(*operands: jax.Array, **params: Hashable) -> list[jax.Array]:
        # With jit disabled, or after it has found a NaN, the bind would come straight back here.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            results = compiled(**params)(*operands)
        if invalid := _invalid_value(results):
            with jax.debug_nans(False), jax.debug_infs(False):
                place = describe(*operands, **params) if describe else name
            raise FloatingPointError(f"invalid value ({invalid}) encountered in {place}")
        return results

    primitive.def_impl(run_eagerly)
    refuse_jet(primitive)
    return primitive


def lower_by_platform(primitive: Primitive, rule: Callable[..., Lowered]) -> None:
    """The rule also gets `platform`, which is None if it is to serve several without kernels."""

    # JAX takes no rule for a plugin's platform until the plugin has started.
    def elsewhere(ctx: mlir.LoweringRuleContext, *args: object, **params: object) -> Lowered:
        first, *others = ctx.platforms or ctx.module_context.platforms
        return rule(ctx, *args, **params, platform=None if others else first)

    mlir.register_lowering(primitive, elsewhere)
    for platform in PLATFORMS:
        mlir.register_lowering(primitive, functools.partial(rule, platform=platform), platform)


def define_batching(primitive: Primitive, rule: Callable[..., list[jax.Array]]) -> None:
    """`rule(operands, axes, **params)` gives results that are mapped along axis 0."""

    def batch(
        _: object, operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Hashable
    ) -> tuple[list[jax.Array], list[int | None]]:
        is_mapped = any(axis is not None for axis in axes)
        results = (
            rule(operands, axes, **params) if is_mapped else primitive.bind(*operands, **params)
        )
        return results, [0 if is_mapped else None] * len(results)

    batching.fancy_primitive_batchers[primitive] = batch


def batch_first(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
    """Moves each operand's mapped axis to the front. An unmapped one gets an axis of size 1."""
    pairs = zip(operands, axes, strict=True)
    return [
        jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs
    ]


def batched_primitive(
    name: str,
    describe: Describe | None = None,
    fold: Callable[..., dict[str, Hashable] | None] = lambda *_, **__: None,
) -> Primitive:
    """A primitive whose operands and results all start with `batch_rank` axes of separate items.

    vmap adds one such axis, so a mapped call is still one call. An operand that is not mapped has
    size 1 there, and is not copied. `fold(operands, is_mapped, **params)` may instead give
    parameters with which the call takes that axis as its own.
    """
    primitive = new_primitive(name, describe)

    def batch(
        operands: Sequence[jax.Array],
        axes: Sequence[int | None],
        batch_rank: int,
        **params: Hashable,
    ) -> list[jax.Array]:
        moved = batch_first(operands, axes)
        if batch_rank == 0 and (own := fold(moved, [axis is not None for axis in axes], **params)):
            return primitive.bind(*moved, batch_rank=0, **own)
        return primitive.bind(*moved, batch_rank=batch_rank + 1, **params)

    define_batching(primitive, batch)
    return primitive


def batch_shape(operands: Sequence[Shaped], batch_rank: int) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(operand.shape[:batch_rank] for operand in operands))


def map_items(function: Callable[..., _Result], operands: Sequence[jax.Array]) -> _Result:
    """vmap over the first batch axis of a batched primitive's operands."""
    (size,) = batch_shape(operands, 1)
    axes = [0 if operand.shape[0] == size else None for operand in operands]
    given = [x.squeeze(0) if axis is None else x for x, axis in zip(operands, axes, strict=True)]
    return jax.vmap(function, axes)(*given)


_Reduce = Callable[..., Sequence[jax.Array]]

_reduce_p = new_primitive("jaxmps_reduce_over")
_reduce_p.def_abstract_eval(lambda *operands, **_: operands)


def reduce_over(axis_name: Hashable, function: _Reduce, *arrays: jax.Array) -> list[jax.Array]:
    """`function` removes the arrays' axis 0, and must allow for more axes after it.

    This has no derivative.
    """
    return _reduce_p.bind(*arrays, axis_name=axis_name, function=function)


def _batch_reduce(
    axis: Axis,
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    axis_name: Hashable,
    function: _Reduce,
) -> tuple[Sequence[jax.Array], list[int | None]]:
    unmapped: list[int | None] = [None] * len(operands)
    if axis.name != axis_name and list(dims) == unmapped:
        return reduce_over(axis_name, function, *operands), unmapped
    stacked = [
        jnp.broadcast_to(x, (axis.size, *x.shape)) if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(operands, dims, strict=True)
    ]
    if axis.name == axis_name:
        return function(*stacked), unmapped
    return reduce_over(axis_name, function, *stacked), [0] * len(operands)


batching.fancy_primitive_batchers[_reduce_p] = _batch_reduce
