"""Small functions of arrays and shapes that the operations share, and the types of pytrees."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax

_T = TypeVar("_T")
# `Pytree[X]` has leaves of type X. Any named tuple passes, whatever its fields are declared as.
Pytree: TypeAlias = _T | Sequence["Pytree[_T]"] | Mapping[str, "Pytree[_T]"] | NamedTuple | None
# For a function that returns a pytree of the type that it was given.
Tree = TypeVar("Tree")


def required(array: jax.Array | None) -> jax.Array:
    """Unwraps an optional input that the caller knows to be present."""
    assert array is not None
    return array


def present(arrays: Mapping[str, _T | None]) -> dict[str, _T]:
    """Drops the entries that are None."""
    return {name: array for name, array in arrays.items() if array is not None}


def total(terms: Sequence[jax.Array]) -> jax.Array:
    """Unlike `sum`, this does not start from a constant 0, which JAX could not transpose."""
    return functools.reduce(operator.add, terms)


def summed_to(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Sums a gradient over the axes along which `shape` was broadcast, in at least float32.

    `shape` may describe only the first axes.
    """
    axes = [axis for axis, size in enumerate(shape) if size != array.shape[axis]]
    return array.sum(axes, keepdims=True).astype(array.dtype) if axes else array
