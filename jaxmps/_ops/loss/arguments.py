"""Checks the arguments that the losses share, and gives cross entropy's keywords their effect."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import TypedDict, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ..._backends.choice import Request
from ..._checks import Checker, with_rank_of
from ..._jax.workarounds import checked_indices
from . import class_shards
from .reference import reduced
from .spec import COSINE, REDUCTIONS, SOFTMAX, LossOutputs, LossSpec, Targets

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


def parse_ignore_index(check: Checker, value: object) -> int | None:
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


def weight_array(check: Checker, name: str, value: object) -> jax.Array:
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


EntropyResult = jax.Array | tuple[jax.Array, jax.Array]

_UNBOUND_ADVICE = "Under plain jit leave it out: the softmax already covers every device."


class EntropyOptions(TypedDict, total=False):
    """As the user gave them. `return_logsumexp` stands apart, since it sets the result's type."""

    weights: ArrayLike | None
    class_weights: ArrayLike | None
    reduction: str
    label_smoothing: float
    ignore_index: int | None
    z_loss: float
    soft_cap: float | None
    axis_name: Hashable | None
    backend: str | None


@dataclasses.dataclass(frozen=True)
class EntropyCall:
    """All that is static about one call."""

    spec: LossSpec
    reduction: str
    axis_name: tuple[Hashable, ...]
    backend: Request

    def evaluate(
        self,
        measure: Callable[[LossSpec, Targets], LossOutputs[jax.Array]],
        shape: tuple[int, ...],
        targets: Targets,
    ) -> EntropyResult:
        """`measure` runs the operation on this device's logits, which have that shape."""
        spec = self.spec
        if targets.labels.dtype == np.int32:
            classes = shape[spec.channel_axis] * math.prod(map(lax.axis_size, self.axis_name))
            labels = checked_indices(targets.labels, classes, spec.ignore_index)
            targets = targets._replace(labels=labels)
        if self.axis_name:
            measure = functools.partial(
                class_shards.over_named_axes, measure, self.axis_name, shape
            )
        outputs = measure(spec, targets)
        value = reduced(self.reduction, outputs, spec.terms_shape(shape))
        if outputs.maxima is None or outputs.logarithms is None:
            return value
        return value, outputs.maxima + outputs.logarithms


def parse_weights(
    check: Checker, given: EntropyOptions, shape: tuple[int, ...], axis: int
) -> tuple[jax.Array | None, jax.Array | None]:
    """The positions' weights with the terms' rank, and the classes' with that of the logits."""
    weights = class_weights = None
    if given["weights"] is not None:
        weights = check.broadcasts(
            "weights (one per position; see also class_weights)",
            weight_array(check, "weights", given["weights"]),
            shape[:axis] + shape[axis + 1 :],
            "the terms' shape",
        )
    if given["class_weights"] is not None:
        vector = weight_array(check, "class_weights", given["class_weights"])
        names = check.named_axes(given["axis_name"], _UNBOUND_ADVICE)
        own, shards = shape[axis], math.prod(map(lax.axis_size, names))
        if vector.shape not in ((own,), (own * shards,)):
            raise check.value_error(
                f"class_weights must have shape ({own * shards},), one per class; got shape "
                f"{vector.shape}"
            )
        if vector.shape != (own,):
            vector = lax.dynamic_slice_in_dim(vector, lax.axis_index(names) * own, own)
        class_weights = lax.expand_dims(vector, [i for i in range(len(shape)) if i != axis])
    return weights, class_weights


def parse_entropy(
    check: Checker, given: EntropyOptions, return_logsumexp: bool, real: np.dtype, axis: int
) -> EntropyCall:
    reduction = check.choice("reduction", given["reduction"], REDUCTIONS)
    ignore_index = parse_ignore_index(check, given["ignore_index"])
    soft_cap = given["soft_cap"]
    cap = None if soft_cap is None else check.number("soft_cap", soft_cap)
    if cap is not None and not 1e-30 < cap < 1e30:
        raise check.value_error(
            f"soft_cap must lie between 1e-30 and 1e30, or be None for no cap; got {soft_cap}"
        )
    if not isinstance(return_logsumexp, bool | np.bool_):
        raise check.type_error(f"return_logsumexp must be True or False; got {return_logsumexp!r}")
    has_weights = given["weights"] is not None or given["class_weights"] is not None
    spec = LossSpec(
        kind=SOFTMAX,
        real=real,
        summed=reduction != "none",
        counts=counts(reduction, has_weights, ignore_index),
        channel_axis=axis,
        smoothing=check.number("label_smoothing", given["label_smoothing"], 0, 1),
        ignore_index=ignore_index,
        z_loss=check.number("z_loss", given["z_loss"], low=0),
        soft_cap=cap,
        returns_logsumexp=bool(return_logsumexp),
    )
    names = check.named_axes(given["axis_name"], _UNBOUND_ADVICE)
    return EntropyCall(spec, reduction, names, check.backend(given["backend"]))
