"""A collective over a named vmap axis that any function of the stacked values can define."""

from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from .primitive import Axis, new_primitive

_Reduce = Callable[..., Sequence[jax.Array]]

_reduce_p = new_primitive("jaxmps_reduce_over")
_reduce_p.def_abstract_eval(lambda *operands, **_: operands)


def reduce_over(axis_name: Hashable, function: _Reduce, *arrays: jax.Array) -> list[jax.Array]:
    """`function` removes the arrays' axis 0, and must allow for more axes after it.

    This has no derivative.
    """
    return _reduce_p.bind(*arrays, axis_name=axis_name, function=function)


def _batch(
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


batching.fancy_primitive_batchers[_reduce_p] = _batch
