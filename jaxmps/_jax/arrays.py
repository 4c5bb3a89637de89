"""Small functions of arrays and shapes that the operations share."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .sharding import vary_together

_Value = TypeVar("_Value")


def required(array: jax.Array | None) -> jax.Array:
    """An optional input that the caller knows to be there."""
    assert array is not None
    return array


def present(arrays: Mapping[str, _Value | None]) -> dict[str, _Value]:
    """Leaves out those that are None."""
    return {name: array for name, array in arrays.items() if array is not None}


def is_static(shape: Iterable[int]) -> bool:
    """Whether no size is symbolic, as it may be under `jax.export`."""
    return all(isinstance(size, int) for size in shape)


def total(terms: Sequence[jax.Array]) -> jax.Array:
    """Unlike `sum`, this does not start from a constant 0, which JAX could not transpose."""
    return functools.reduce(operator.add, terms)


def summed_to(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Sums a gradient over the axes along which `shape` was broadcast, in at least float32.

    `shape` may describe only the first axes.
    """
    axes = [axis for axis, size in enumerate(shape) if size != array.shape[axis]]
    return array.sum(axes, keepdims=True).astype(array.dtype) if axes else array


def broadcast_together(*operands: ArrayLike) -> list[jax.Array]:
    """Gives them one shape and one dtype, and under shard_map makes them vary alike."""
    dtype = jnp.result_type(*operands)
    return vary_together(jnp.broadcast_arrays(*(jnp.asarray(x, dtype) for x in operands)))
