"""Checks the arguments of a row norm, and turns them into a spec and inputs."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..._checks import Checker, compute_dtype
from ..activation import parse_activation


class RowInputs(NamedTuple):
    """All have x's rank. gamma and beta have whole rows, and the arithmetic's type."""

    x: jax.Array
    branch: jax.Array | None = None
    gamma: jax.Array | None = None
    beta: jax.Array | None = None
    mask: jax.Array | None = None


class RowOutputs(NamedTuple):
    y: jax.Array
    total: jax.Array | None  # x, plus the branch if there is one


class RowStatistics(NamedTuple):
    """What is saved for each row."""

    means: jax.Array | None  # if centred
    rstds: jax.Array  # 1 / standard deviation
    counts: jax.Array | None  # under a mask


@dataclasses.dataclass(frozen=True)
class RowNormSpec:
    centred: bool  # layer norm, and not RMS norm
    real: np.dtype  # of the arithmetic, the parameters and the statistics
    dtype: np.dtype  # of y
    epsilon: float
    activation: str
    negative_slope: float
    returns_total: bool


_Shape = tuple[int, ...]


def row_axes(check: Checker, axis: object, shape: _Shape) -> _Shape:
    if not shape:
        raise check.value_error("x must have at least 1 axis; got a scalar")
    given = axis if isinstance(axis, tuple | list | range) else (axis,)
    axes = sorted(check.axis("axis", one, shape) for one in given)
    if not axes or axes != list(range(axes[0], axes[0] + len(axes))):
        raise check.value_error(
            f"axis must be one axis or several adjacent ones; got {axis} for x of shape {shape}"
        )
    return tuple(axes)


def _with_rank(check: Checker, name: str, array: jax.Array, shape: _Shape) -> jax.Array:
    """Adds leading axes of size 1. `RowLayout` handles any broadcast, so none is expanded."""
    check.broadcasts(name, array, shape, "x's shape")
    return jnp.expand_dims(array, range(len(shape) - array.ndim))


def _parameter(check: Checker, name: str, value: object, shape: _Shape, axes: _Shape) -> jax.Array:
    array = check.floating(name, value)
    if array.ndim != 1 or array.shape == (1,):
        return _with_rank(check, name, array, shape)
    along = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    if array.shape[0] == shape[axes[-1]]:
        return jnp.expand_dims(array, [axis for axis in range(len(shape)) if axis != axes[-1]])
    if array.shape[0] == math.prod(along):
        return array.reshape(along)
    raise check.value_error(
        f"{name} goes along axis if it is a vector, and must then have shape "
        f"({shape[axes[-1]]},), for x of shape {shape}; got shape {array.shape}"
    )


def parse(
    check: Checker,
    x: jax.Array,
    branch: jax.Array | None,
    gamma: object,
    beta: object,
    axes: _Shape,
    *,
    centred: bool,
    epsilon: object,
    activation: object,
    mask: object,
    dtype: DTypeLike | None,
) -> tuple[RowNormSpec, RowInputs]:
    """The inputs have x's rank, but their rows still lie along `axes`."""
    if branch is not None and branch.shape != x.shape:
        raise check.value_error(f"branch must have x's shape, {x.shape}; got shape {branch.shape}")
    length = math.prod(x.shape[axis] for axis in axes)
    if isinstance(length, int) and length >= 2**31:
        raise check.value_error(f"a row must have fewer than 2^31 elements; got {length}")
    parameters = {
        name: _parameter(check, name, value, x.shape, axes)
        for name, value in dict(gamma=gamma, beta=beta).items()
        if value is not None
    }
    kept = None if mask is None else _with_rank(check, "mask", check.boolean("mask", mask), x.shape)

    with jax.numpy_dtype_promotion("standard"):
        total = jnp.result_type(x, x if branch is None else branch)
    dtype = total if dtype is None else check.dtype("dtype", dtype)
    real = compute_dtype(total, dtype, *parameters.values())
    epsilon = check.number("epsilon", epsilon, low=0)
    spec = RowNormSpec(
        centred, real, dtype, epsilon, *parse_activation(check, activation), branch is not None
    )
    # A weakly typed term takes the other's type.
    terms = [a if a is None else a.astype(total if a.weak_type else a.dtype) for a in (x, branch)]
    wide = {name: array.astype(real) for name, array in parameters.items()}
    return spec, RowInputs(*terms, **wide, mask=kept)  # type: ignore[arg-type, misc]
