"""What describes a loss: its static options, and its arrays."""

import dataclasses
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

SOFTMAX = "softmax_cross_entropy"
COSINE = "cosine_distance"

# Each kind, with the options that apply to it.
KINDS = {
    "mean_absolute_error": (),
    "mean_squared_error": (),
    SOFTMAX: ("channel_axis", "label_smoothing", "ignore_index"),
    "sigmoid_cross_entropy": ("label_smoothing",),
    "categorical_cross_entropy": (),
    "hinge": (),
    "huber": ("delta",),
    COSINE: ("channel_axis",),
    "log": ("epsilon",),
    "kl_divergence": (),
}

REDUCTIONS = ("none", "sum", "mean", "sum_by_nonzero_weights")


_T = TypeVar("_T")


class LossInputs(NamedTuple, Generic[_T]):
    predictions: _T
    labels: _T  # floats, or int32 class indices
    weights: _T | None = None  # of the terms' rank
    class_weights: _T | None = None  # of the predictions' rank; softmax only


class Targets(NamedTuple):
    """The inputs of softmax cross entropy, other than the logits."""

    labels: jax.Array
    weights: jax.Array | None
    class_weights: jax.Array | None


def has_indices(inputs: LossInputs[jax.Array]) -> bool:
    return inputs.labels.dtype == np.int32


class LossOutputs(NamedTuple, Generic[_T]):
    value: _T  # the terms, or their sum
    divisor: _T | None = None  # where it depends on the data
    # Each position's log-sum-exp is their sum. The maxima have no derivative: they are a shift,
    # kept apart so that the logarithms keep their digits.
    maxima: _T | None = None
    logarithms: _T | None = None


class SoftmaxSaved(NamedTuple, Generic[_T]):
    """For each position. native/kernels/loss/class_loss.h has the formulas."""

    maxima: _T
    other_exps: _T
    masses: _T | None = None  # if `LossSpec.has_masses`


@dataclasses.dataclass(frozen=True)
class LossSpec:
    kind: str
    real: np.dtype
    summed: bool
    counts: str | None  # "terms" that are not ignored, those with non-zero "weights", or None
    channel_axis: int
    smoothing: float
    ignore_index: int | None
    epsilon: float = 0.0
    delta: float = 0.0
    z_loss: float = 0.0
    soft_cap: float | None = None
    returns_logsumexp: bool = False
    # If the predictions have only a slice of the classes, how many there are in all. An index
    # outside the slice is then no error.
    all_classes: int | None = None
    # `accelerate` must mean what the formulas of JAX and optax mean. There a soft cap turns -inf
    # into -cap, and a class index out of range still has the log-sum-exp's gradient. Its term is
    # then undefined, and the caller supplies it.
    caps_minus_infinity: bool = False
    allows_any_index: bool = False  # only without smoothing, class weights and `axis_name`

    def has_masses(self, inputs: LossInputs[jax.Array]) -> bool:
        """Whether a position's labels, times the class weights, may sum to anything but 1."""
        is_sliced = self.all_classes is not None
        return not has_indices(inputs) or inputs.class_weights is not None or is_sliced

    @property
    def capped_minus_infinity(self) -> float:
        return -self.soft_cap if self.soft_cap and self.caps_minus_infinity else -np.inf

    @property
    def checks_indices(self) -> bool:
        """Whether a class index out of range gives NaN."""
        return self.all_classes is None and not self.allows_any_index

    def smoothed_floor(self, classes: int) -> float:
        return self.smoothing / max(self.all_classes or classes, 1)

    def terms_shape(self, shape: tuple[_T, ...]) -> tuple[_T, ...]:
        if self.kind not in (SOFTMAX, COSINE):
            return shape
        return shape[: self.channel_axis] + shape[self.channel_axis + 1 :]
