"""A broadcast whose gradient a CPU sums quickly.

XLA's float32 sums on a CPU take about 10 ns for each result, however few its terms. Over short
last axes, adding their slices is up to ten times as fast.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad, mlir

from .pointwise import total
from .primitive import define_batching, new_primitive

# With more terms, XLA's own sum catches up.
_MOST_TERMS = 16

# Gives an array's last axes these `sizes`: by repeating it from ones, or by summing it to ones.
# Each is the other's transpose.
_resize_p = new_primitive("jaxmps_resize_last_axes")


def _resized(shape: tuple[int, ...], sizes: tuple[int, ...]) -> tuple[int, ...]:
    return shape[: -len(sizes)] + sizes


@_resize_p.def_abstract_eval
def _result_types(x: ShapedArray, sizes: tuple[int, ...]) -> list[ShapedArray]:
    return [x.update(shape=_resized(x.shape, sizes))]


def _evaluate(x: jax.Array, sizes: tuple[int, ...], by_slices: bool = False) -> list[jax.Array]:
    if math.prod(sizes) > 1:
        return [jnp.broadcast_to(x, _resized(x.shape, sizes))]
    axes = range(-len(sizes), 0)
    if not by_slices:
        return [x.sum(tuple(axes), keepdims=True)]
    for axis in axes:
        x = total(jnp.split(x, x.shape[axis], axis))
    return [x]


def _transpose(
    cotangents: Sequence[jax.Array | ad.Zero], x: ad.UndefinedPrimal, sizes: tuple[int, ...]
) -> list[jax.Array | None]:
    (cotangent,) = cotangents
    if isinstance(cotangent, ad.Zero):
        return [None]
    return [*_resize_p.bind(cotangent, sizes=x.aval.shape[-len(sizes) :])]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int], sizes: tuple[int, ...]
) -> list[jax.Array]:
    return _resize_p.bind(jnp.moveaxis(operands[0], axes[0], 0), sizes=sizes)


ad.deflinear2(_resize_p, _transpose)
define_batching(_resize_p, _batch)
mlir.register_lowering(_resize_p, mlir.lower_fun(_evaluate))
mlir.register_lowering(
    _resize_p, mlir.lower_fun(functools.partial(_evaluate, by_slices=True)), platform="cpu"
)


def fill_short_last_axes(x: jax.Array, full: tuple[int, ...]) -> jax.Array:
    """Broadcasts x along the last axes that it lacks, if they are short. The ranks are equal."""
    lacking = len(list(itertools.takewhile(lambda size: size == 1, reversed(x.shape))))
    sizes = full[x.ndim - lacking :]
    terms = math.prod(sizes)
    is_short = isinstance(terms, int) and 1 < terms <= _MOST_TERMS  # a size may be symbolic
    return _resize_p.bind(x, sizes=sizes)[0] if is_short else x
