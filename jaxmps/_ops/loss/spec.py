"""What describes a loss: its static options, and its arrays.

A loss is a weighted sum of *terms*. An elementwise loss has one term for each element. Softmax
cross entropy and cosine distance sum over an axis of classes, and have one for each *position*.
"""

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


class LossOutputs(NamedTuple, Generic[_T]):
    value: _T  # the terms, or their sum
    divisor: _T | None = None  # of a mean, if it depends on the data
    # Each position's log-sum-exp is the sum of these two. The maxima are a shift with no
    # derivative, and are kept separate so that the logarithms stay accurate.
    maxima: _T | None = None
    logarithms: _T | None = None


class SoftmaxSaved(NamedTuple, Generic[_T]):
    """What the forward pass saves for each position. native/kernels/loss/class_loss.h says why."""

    maxima: _T
    other_exps: _T  # sum(exp(logits - maximum)) - 1
    masses: _T | None = None  # sum(labels * class_weights), if `LossSpec.has_masses`


# Only the code that builds a plan has buffers in these tuples. Elsewhere they hold arrays.
Inputs = LossInputs[jax.Array]
Outputs = LossOutputs[jax.Array]
Statistics = SoftmaxSaved[jax.Array]


def has_indices(inputs: Inputs) -> bool:
    return inputs.labels.dtype == np.int32


@dataclasses.dataclass(frozen=True)
class LossSpec:
    kind: str
    real: np.dtype
    summed: bool
    # What the divisor counts: the "terms" that are not ignored, or those with non-zero "weights".
    counts: str | None
    channel_axis: int
    smoothing: float
    ignore_index: int | None
    epsilon: float = 0.0
    delta: float = 0.0
    z_loss: float = 0.0
    soft_cap: float | None = None
    returns_logsumexp: bool = False
    # The total number of classes, if the predictions are only a shard of them. An index outside the
    # shard is then not an error.
    all_classes: int | None = None
    # These two let `accelerate` match JAX's and optax's formulas. There a soft cap turns -inf into
    # -cap, and a class index out of range still has the log-sum-exp's gradient. The term of such an
    # index is undefined here, and the caller supplies it.
    caps_minus_infinity: bool = False
    allows_any_index: bool = False  # only without smoothing, class weights and `axis_name`

    def has_masses(self, inputs: Inputs) -> bool:
        """Whether a position's labels, times the class weights, may sum to anything but 1."""
        is_shard = self.all_classes is not None
        return not has_indices(inputs) or inputs.class_weights is not None or is_shard

    def is_one_hot(self, inputs: Inputs) -> bool:
        """Whether the labels are plain class indices, for which the kernels have a fast path."""
        return has_indices(inputs) and self.smoothing == 0 and inputs.class_weights is None

    @property
    def capped_minus_infinity(self) -> float:
        return -self.soft_cap if self.soft_cap and self.caps_minus_infinity else -np.inf

    @property
    def checks_indices(self) -> bool:
        """Whether a class index out of range gives NaN."""
        return self.all_classes is None and not self.allows_any_index

    def smoothed_floor(self, classes: int) -> float:
        """What label smoothing adds to each class's label."""
        return self.smoothing / max(self.all_classes or classes, 1)

    def terms_shape(self, shape: tuple[_T, ...]) -> tuple[_T, ...]:
        if self.kind not in (SOFTMAX, COSINE):
            return shape
        return shape[: self.channel_axis] + shape[self.channel_axis + 1 :]
