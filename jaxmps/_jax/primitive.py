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
from jax.typing import ArrayLike, DTypeLike

from .._backends.choice import PLATFORMS
from .sharding import Spec, Typed, mesh_of, named_sharding, vary_together

# What a lowering rule returns.
Lowered = Sequence[mlir.ir.Value | Sequence[mlir.ir.Value]]

_Result = TypeVar("_Result")


class Axis(Protocol):
    """The mapped axis, as JAX describes it to a batching rule."""

    name: Hashable
    size: int


def result_type(
    operands: Sequence[ShapedArray], shape: Sequence[int], dtype: DTypeLike, spec: Spec = ()
) -> ShapedArray:
    """An abstract array on the operands' mesh that varies, under shard_map, wherever they do."""
    like = max(operands, key=lambda aval: len(aval.manual_axis_type.varying))
    sharding = named_sharding(mesh_of(operands), spec, shape)
    return like.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def operand_types(ctx: mlir.LoweringRuleContext) -> Sequence[ShapedArray]:
    """JAX allows for other abstract values, but these primitives take only arrays."""
    return cast(Sequence[ShapedArray], ctx.avals_in)


def _invalid_value(results: Sequence[jax.Array]) -> str | None:
    """Returns "nan" or "inf" if a result holds one and JAX's flag for debugging it is set."""
    checks = {"nan": (jax.debug_nans, jnp.isnan), "inf": (jax.debug_infs, jnp.isinf)}
    for name, (flag, test) in checks.items():
        if flag.value and any(test(result).any() for result in results):
            return name
    return None


def refuse_jet(primitive: Primitive) -> None:
    """Without a rule, `jet` raises a bare KeyError."""

    def refuse(*_: Sequence[jax.Array], **__: Hashable) -> NoReturn:
        raise NotImplementedError(
            "jaxmps has no rules for jax.experimental.jet. Nest jax.jvp in its place. A function "
            "from jaxmps.accelerate works if no jax.jit stands between it and jet."
        )

    jet.jet_rules[primitive] = refuse


def new_primitive(name: str, describe: Callable[..., str] | None = None) -> Primitive:
    """Makes a primitive with several results, which is compiled when it is called eagerly.

    `describe(*operands, **params)` names the call in the error under `jax.debug_nans`.
    """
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
    """The rule also gets `platform`. None stands for several platforms that have no kernels."""

    # JAX accepts no rule for a plugin's platform until the plugin starts, so this one covers those.
    def default(ctx: mlir.LoweringRuleContext, *args: mlir.ir.Value, **params: Hashable) -> Lowered:
        first, *others = ctx.platforms or ctx.module_context.platforms
        return rule(ctx, *args, **params, platform=None if others else first)

    mlir.register_lowering(primitive, default)
    for platform in PLATFORMS:
        mlir.register_lowering(primitive, functools.partial(rule, platform=platform), platform)


def define_batching(primitive: Primitive, rule: Callable[..., list[jax.Array]]) -> None:
    """`rule(operands, axes, **params)` gives results that are mapped along axis 0."""

    def batch(
        _: Axis, operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Hashable
    ) -> tuple[list[jax.Array], list[int | None]]:
        is_mapped = any(axis is not None for axis in axes)
        results = (
            rule(operands, axes, **params) if is_mapped else primitive.bind(*operands, **params)
        )
        return results, [0 if is_mapped else None] * len(results)

    batching.fancy_primitive_batchers[primitive] = batch


def _batch_first(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
    """Moves each operand's mapped axis to the front. An unmapped one gets an axis of size 1."""
    pairs = zip(operands, axes, strict=True)
    return [
        jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs
    ]


def broadcast_together(*operands: ArrayLike) -> list[jax.Array]:
    """Gives the operands one shape and one dtype, and under shard_map makes them vary alike."""
    dtype = jnp.result_type(*operands)
    return vary_together(jnp.broadcast_arrays(*(jnp.asarray(x, dtype) for x in operands)))


def define_elementwise_batching(primitive: Primitive) -> None:
    define_batching(
        primitive,
        lambda x, axes, **kind: primitive.bind(*broadcast_together(*_batch_first(x, axes)), **kind),
    )


def batched_primitive(
    name: str,
    describe: Callable[..., str] | None = None,
    fold: Callable[..., dict[str, Hashable] | None] = lambda *_, **__: None,
) -> Primitive:
    """Makes a primitive whose operands and results all start with `batch_rank` batch axes.

    Each index into those axes is an *item*: a problem that is independent of the others. vmap adds
    a batch axis, so a mapped call is still one call. An unmapped operand has size 1 there, and is
    not copied. `fold(operands, is_mapped, **params)` may instead return new parameters, with which
    the mapped axis is an ordinary axis of a single item.
    """
    primitive = new_primitive(name, describe)

    def batch(
        operands: Sequence[jax.Array],
        axes: Sequence[int | None],
        batch_rank: int,
        **params: Hashable,
    ) -> list[jax.Array]:
        moved = _batch_first(operands, axes)
        if batch_rank == 0 and (own := fold(moved, [axis is not None for axis in axes], **params)):
            return primitive.bind(*moved, batch_rank=0, **own)
        return primitive.bind(*moved, batch_rank=batch_rank + 1, **params)

    define_batching(primitive, batch)
    return primitive


def batch_shape(operands: Sequence[Typed], batch_rank: int) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(operand.shape[:batch_rank] for operand in operands))


def map_items(function: Callable[..., _Result], batch_rank: int, *operands: jax.Array) -> _Result:
    """Applies the function to each item, by a vmap over each batch axis."""
    if batch_rank == 0:
        return function(*operands)
    (size,) = batch_shape(operands, 1)
    axes = [0 if operand.shape[0] == size else None for operand in operands]
    given = [x.squeeze(0) if axis is None else x for x, axis in zip(operands, axes, strict=True)]
    return jax.vmap(functools.partial(map_items, function, batch_rank - 1), axes)(*given)


_Reduce = Callable[..., Sequence[jax.Array]]

_reduce_p = new_primitive("jaxmps_reduce_over")
_reduce_p.def_abstract_eval(lambda *operands, **_: operands)


def reduce_over(axis_name: Hashable, function: _Reduce, *arrays: jax.Array) -> list[jax.Array]:
    """Reduces over a vmap's named axis. This has no derivative.

    `function` gets that axis as axis 0 and removes it. Inner vmaps add further axes after it.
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
