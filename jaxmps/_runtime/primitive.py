"""What jaxmps's JAX primitives have in common."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching
from jax.sharding import NamedSharding, PartitionSpec


def result_type(operands: Sequence[Any], shape: Sequence[Any], dtype: Any) -> Any:
    """An abstract array on the operands' mesh that varies, under shard_map, wherever they do."""
    like = max(operands, key=lambda aval: len(aval.manual_axis_type.varying))
    sharding = NamedSharding(like.sharding.mesh, PartitionSpec(*[None] * len(shape)))
    return like.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def batched_primitive(name: str) -> Primitive:
    """A primitive whose operands and results all start with `batch_rank` axes of separate items.

    vmap adds one such axis, so a mapped call is still one call.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True

    @functools.lru_cache(maxsize=1024)
    def compiled(**params: Any) -> Any:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run_eagerly(*operands: jax.Array, **params: Any) -> Any:
        # With jit disabled, the bind would come straight back here.
        with jax.disable_jit(False):
            return compiled(**params)(*operands)

    def batch(operands: Sequence[Any], axes: Sequence[Any], batch_rank: int, **params: Any) -> Any:
        pairs = list(zip(operands, axes, strict=True))
        size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
        moved = [batching.bdim_at_front(operand, axis, 1) for operand, axis in pairs]
        moved = [jax.numpy.broadcast_to(operand, (size, *operand.shape[1:])) for operand in moved]
        results = primitive.bind(*moved, batch_rank=batch_rank + 1, **params)
        return results, [0] * len(results)

    primitive.def_impl(run_eagerly)
    batching.primitive_batchers[primitive] = batch
    return primitive
