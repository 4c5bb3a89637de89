"""Checks the arguments that `loss`, `cross_entropy` and `linear_cross_entropy` share."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ..._backends.choice import Request
from ..._checks import Checker, compute_dtype, with_rank_of
from ..._jax.arrays import Tree, required
from ..._jax.workarounds import checked_indices
from . import class_shards
from .spec import COSINE, REDUCTIONS, SOFTMAX, HeadInputs, Inputs, LossSpec, Outputs, has_indices

_INT32 = np.iinfo(np.int32)
_UNBOUND_ADVICE = "Under plain jit leave it out: the softmax already covers every device."

_Shape = tuple[int, ...]
# The loss, alone or followed by each position's log-sum-exp, top class or both.
LossResult = jax.Array | tuple[jax.Array, ...]


class EntropyOptions(TypedDict, total=False):
    """The keywords that the overloads share, because they do not affect the result's type."""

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
class LossCall:
    """The static arguments of one call."""

    spec: LossSpec
    reduction: str
    axis_name: tuple[Hashable, ...]
    backend: Request

    def evaluate(self, run: Callable[[LossSpec, Inputs], Outputs], inputs: Inputs) -> LossResult:
        """Applies `axis_name` and `reduction` to `run`, the operation on this device's classes."""
        spec, shape = self.spec, inputs.predictions.shape
        if has_indices(inputs):
            classes = shape[spec.channel_axis] * lax.axis_size(self.axis_name)
            labels = checked_indices(inputs.labels, classes, spec.ignore_index)
            inputs = inputs._replace(labels=labels)
        if self.axis_name:
            outputs = class_shards.over_named_axes(run, self.axis_name, spec, inputs)
        else:
            outputs = run(spec, inputs)
        value, divisor = outputs.value, outputs.divisor
        if self.reduction not in ("none", "sum"):
            if divisor is None:
                divisor = jnp.asarray(math.prod(spec.terms_shape(shape)) * 1.0, value.dtype)
            value /= jnp.maximum(lax.stop_gradient(divisor), 1)
        more = []
        if spec.returns_logsumexp:
            more.append(required(outputs.maxima) + required(outputs.logarithms))
        if spec.returns_argmax:
            more.append(required(outputs.tops))
        return (value, *more) if more else value


def class_axis(check: Checker, name: str, channel_axis: object, shape: _Shape) -> int:
    if not shape:
        raise check.value_error(f"{name} must have a channel axis; got a scalar")
    axis = check.axis("channel_axis", channel_axis, shape)
    if isinstance(shape[axis], int) and shape[axis] >= _INT32.max:
        raise check.value_error(f"there must be fewer than 2^31 - 1 classes; got {shape[axis]}")
    return axis


def as_int32(indices: np.ndarray | jax.Array) -> jax.Array:
    """Clamps wider integers, since an index that wrapped around could land on a real class."""
    if np.can_cast(indices.dtype, np.int32):
        return jnp.asarray(indices, jnp.int32)
    lowest = max(_INT32.min, np.iinfo(indices.dtype).min)
    return jnp.asarray(indices.clip(lowest, _INT32.max).astype(np.int32))


def labels(check: Checker, kind: str, value: object, shape: _Shape, terms: _Shape) -> jax.Array:
    """Returns class indices as int32, or else floats with the predictions' rank."""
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
    return with_rank_of(check.floating("labels", array), shape)


def weight_array(check: Checker, name: str, value: object) -> jax.Array:
    array = check.array(name, value)
    return array if array.dtype == jnp.bool_ else check.floating(name, array)


def parse_weights(
    check: Checker,
    weights: object,
    class_weights: object,
    axis_name: object,
    shape: _Shape,
    axis: int,
) -> tuple[jax.Array | None, jax.Array | None]:
    """Gives the positions' weights the terms' rank, and the class weights the logits' rank."""
    per_position = None
    if weights is not None:
        per_position = check.broadcasts(
            "weights (one per position; see also class_weights)",
            weight_array(check, "weights", weights),
            shape[:axis] + shape[axis + 1 :],
            "the terms' shape",
        )
    if class_weights is None:
        return per_position, None
    vector = weight_array(check, "class_weights", class_weights)
    names = check.named_axes(axis_name, _UNBOUND_ADVICE)
    local, total = shape[axis], shape[axis] * lax.axis_size(names)
    if vector.shape not in ((local,), (total,)):
        raise check.value_error(
            f"class_weights must have shape ({total},), one per class; got shape {vector.shape}"
        )
    if vector.shape != (local,):
        vector = lax.dynamic_slice_in_dim(vector, lax.axis_index(names) * local, local)
    return per_position, lax.expand_dims(vector, [i for i in range(len(shape)) if i != axis])


def parse_spec(
    check: Checker,
    kind: str,
    inputs: Inputs | HeadInputs,
    axis: int,
    reduction: str,
    label_smoothing: float,
    ignore_index: int | None,
) -> LossSpec:
    """Checks the options that all three functions have."""
    check.choice("reduction", reduction, REDUCTIONS)
    if ignore_index is not None:
        ignore_index = check.integer("ignore_index", ignore_index)
        if not _INT32.min < ignore_index < _INT32.max:
            raise check.value_error(
                f"ignore_index must lie strictly inside int32's range; got {ignore_index}"
            )
        if kind == SOFTMAX and inputs.labels.dtype != np.int32:
            shape = inputs.labels.shape
            terms = shape[:axis] + shape[axis + 1 :]
            raise check.value_error(
                f"ignore_index needs integer class indices of shape {terms}; got dense labels of "
                f"shape {shape}. Give the positions to leave out a weight of 0."
            )
    counts = "terms" if reduction not in ("none", "sum") and ignore_index is not None else None
    has_weights = inputs.weights is not None or inputs.class_weights is not None
    if reduction == "sum_by_nonzero_weights" and has_weights:
        counts = "weights"
    smoothing = check.number("label_smoothing", label_smoothing, 0, 1)
    summed = reduction != "none"
    return LossSpec(kind, compute_dtype(*inputs), summed, counts, axis, smoothing, ignore_index)


def parse_entropy(
    check: Checker,
    spec: LossSpec,
    classes: int,
    reduction: str,
    z_loss: float,
    soft_cap: float | None,
    return_logsumexp: bool,
    return_argmax: bool,
    axis_name: Hashable | None,
    backend: str | None,
) -> LossCall:
    """Adds the options that `cross_entropy` and `linear_cross_entropy` have beyond `loss`."""
    cap = None if soft_cap is None else check.number("soft_cap", soft_cap)
    if cap is not None and not 1e-30 < cap < 1e30:
        raise check.value_error(
            f"soft_cap must lie between 1e-30 and 1e30, or be None for no cap; got {soft_cap}"
        )
    for name, flag in dict(return_logsumexp=return_logsumexp, return_argmax=return_argmax).items():
        if not isinstance(flag, bool | np.bool_):
            raise check.type_error(f"{name} must be True or False; got {flag!r}")
    if return_argmax and classes == 0:
        raise check.value_error("return_argmax needs at least 1 class; got 0")
    z_loss = check.number("z_loss", z_loss, low=0)
    spec = dataclasses.replace(
        spec,
        z_loss=z_loss,
        soft_cap=cap,
        returns_logsumexp=bool(return_logsumexp),
        returns_argmax=bool(return_argmax),
    )
    names = check.named_axes(axis_name, _UNBOUND_ADVICE)
    return LossCall(spec, reduction, names, check.backend(backend))


def narrowed(real: np.dtype, arrays: Tree) -> Tree:
    """Casts arrays that are wider than the arithmetic's type, as only Python scalars can be."""
    return jax.tree.map(
        lambda x: x.astype(real if x.dtype.itemsize > real.itemsize else x.dtype), arrays
    )
