"""Checks the arguments that the losses share."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..._checks import Checker, with_rank_of
from .spec import COSINE, SOFTMAX

_INT32 = np.iinfo(np.int32)

_Shape = tuple[int, ...]
_Arrays = TypeVar("_Arrays")


def class_axis(check: Checker, name: str, channel_axis: object, shape: _Shape) -> int:
    if not shape:
        raise check.value_error(f"{name} must have a channel axis; got a scalar")
    axis = check.axis("channel_axis", channel_axis, shape)
    if isinstance(shape[axis], int) and shape[axis] >= _INT32.max:
        raise check.value_error(f"there must be fewer than 2^31 - 1 classes; got {shape[axis]}")
    return axis


def ignore_index(check: Checker, value: object) -> int | None:
    if value is None:
        return None
    index = check.integer("ignore_index", value)
    if not _INT32.min < index < _INT32.max:
        raise check.value_error(f"ignore_index must lie strictly inside int32's range; got {value}")
    return index


def as_int32(indices: np.ndarray | jax.Array) -> jax.Array:
    """Saturates, since an index that wrapped around could land on a real class."""
    if np.can_cast(indices.dtype, np.int32):
        return jnp.asarray(indices, jnp.int32)
    lowest = max(_INT32.min, np.iinfo(indices.dtype).min)
    return jnp.asarray(indices.clip(lowest, _INT32.max).astype(np.int32))


def labels(
    check: Checker, kind: str, value: object, shape: _Shape, terms: _Shape, ignored: int | None
) -> jax.Array:
    """Class indices as int32, or else floats with the predictions' rank."""
    array = check.data("labels", value)
    if kind == SOFTMAX and array.shape == terms and jnp.issubdtype(array.dtype, jnp.integer):
        return as_int32(array)
    is_elementwise = kind not in (SOFTMAX, COSINE)
    if array.shape != shape and not (is_elementwise and array.ndim == 0):
        others = {SOFTMAX: f", or be integer class indices of shape {terms}", COSINE: ""}
        other = others.get(kind, ", or be a scalar")
        raise check.value_error(
            f"labels must have the predictions' shape, {shape}{other}; got {array.dtype} of shape "
            f"{array.shape}"
        )
    if ignored is not None:
        raise check.value_error(
            f"ignore_index needs integer class indices of shape {terms}; got dense labels of shape "
            f"{shape}. Give the positions to leave out a weight of 0."
        )
    return with_rank_of(check.floating("labels", array), shape)


def weights(check: Checker, name: str, value: object) -> jax.Array:
    array = check.array(name, value)
    return array if array.dtype == jnp.bool_ else check.floating(name, array)


def counts(reduction: str, has_weights: bool, ignored: int | None) -> str | None:
    """For `LossSpec.counts`."""
    if reduction == "sum_by_nonzero_weights" and has_weights:
        return "weights"
    return "terms" if reduction not in ("none", "sum") and ignored is not None else None


def narrowed(real: np.dtype, arrays: _Arrays) -> _Arrays:
    """Only Python scalars can be wider than the arithmetic."""
    return jax.tree.map(
        lambda x: x.astype(real if x.dtype.itemsize > real.itemsize else x.dtype), arrays
    )
