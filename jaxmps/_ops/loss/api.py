"""The public loss function."""

import functools
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from ..._backends.choice import Request
from ..._checks import Checker, compute_dtype
from ..._jax.derivatives import apply
from ..._jax.workarounds import checked_indices
from . import arguments
from .operation import ClassLoss, ElementwiseLoss
from .reference import reduced
from .spec import COSINE, KINDS, REDUCTIONS, SOFTMAX, LossInputs, LossOutputs, LossSpec, has_indices

_Shape = tuple[int, ...]


class _KindOptions(NamedTuple):
    """Those that apply to only some kinds, with their defaults."""

    channel_axis: int = -1
    label_smoothing: float = 0.0
    ignore_index: int | None = None
    epsilon: float = 1e-7
    delta: float = 1.0


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _loss(
    spec: LossSpec, reduction: str, backend: Request, inputs: LossInputs[jax.Array]
) -> jax.Array:
    if has_indices(inputs):
        classes = inputs.predictions.shape[spec.channel_axis]
        inputs = inputs._replace(labels=checked_indices(inputs.labels, classes, spec.ignore_index))
    operation = ClassLoss(spec) if spec.kind in (SOFTMAX, COSINE) else ElementwiseLoss(spec)
    outputs: LossOutputs[jax.Array] = apply(operation, inputs, backend)  # type: ignore[misc]
    return reduced(reduction, outputs, spec.terms_shape(inputs.predictions.shape))


def _weights(
    check: Checker, kind: str, weights: object, shape: _Shape, terms: _Shape
) -> dict[str, jax.Array]:
    if weights is None:
        return {}
    array = arguments.weight_array(check, "weights", weights)
    if kind == SOFTMAX and array.ndim == len(shape):
        return {
            "class_weights": check.broadcasts("weights", array, shape, "the predictions' shape")
        }
    hint = (
        " (weights per class need the predictions' rank, as in (1, C))" if kind == SOFTMAX else ""
    )
    return {"weights": check.broadcasts(f"weights{hint}", array, terms, "the terms' shape")}


def _options(check: Checker, kind: str, given: _KindOptions) -> _KindOptions:
    options = _KindOptions(
        channel_axis=check.integer("channel_axis", given.channel_axis),
        label_smoothing=check.number("label_smoothing", given.label_smoothing, 0, 1),
        ignore_index=arguments.parse_ignore_index(check, given.ignore_index),
        epsilon=check.number("epsilon", given.epsilon, low=0),
        delta=check.number("delta", given.delta, low=0),
    )
    for name, value in options._asdict().items():
        if value != _KindOptions._field_defaults[name] and name not in KINDS[kind]:
            kinds = " and ".join(repr(other) for other in KINDS if name in KINDS[other])
            raise check.value_error(
                f"{name} applies only to {kinds}; got {name}={value} with kind={kind!r}"
            )
    return options


def loss(
    predictions: ArrayLike,
    labels: ArrayLike,
    *,
    kind: str,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
    channel_axis: int = -1,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    epsilon: float = 1e-7,
    delta: float = 1.0,
    backend: str | None = None,
) -> jax.Array:
    """A weighted loss, differentiable in the predictions, float labels and weights.

    Softmax cross entropy and cosine distance give one term per position, summed over
    `channel_axis`. The other kinds give one per element.

    Args:
        predictions: Logits for the softmax and sigmoid kinds, log-probabilities for
            "kl_divergence", probabilities for "categorical_cross_entropy" and "log".
        labels: Of the predictions' shape. Softmax cross entropy also takes integer class indices
            of the terms' shape; one out of range gives NaN.
        kind: "mean_absolute_error", "mean_squared_error", "softmax_cross_entropy",
            "sigmoid_cross_entropy", "categorical_cross_entropy", "hinge", "huber",
            "cosine_distance", "log" or "kl_divergence".
        weights: Broadcasts to the terms. Softmax cross entropy also takes weights of the
            predictions' rank, which multiply each class's part of the term: class weights are
            (1, C), never (C,). A weight of 0 gives a term of 0, whatever the prediction holds.
        reduction: "none", "sum", "mean" (over the terms that are not ignored) or
            "sum_by_nonzero_weights" (over those that also have a weight other than 0). Unlike in
            PyTorch, the size of a weight never enters a divisor.
        channel_axis: For softmax cross entropy and cosine distance.
        label_smoothing: For softmax and sigmoid cross entropy.
        ignore_index: A class index whose terms are 0 and not counted.
        epsilon: For "log"; added inside both logarithms.
        delta: For "huber"; where it turns from quadratic to linear.
        backend: One of `jaxmps.backends()`; by default JAXMPS_BACKEND, or else the best here.

    Returns:
        A scalar, or the terms for "none": float32, or float64 if an input is.
    """
    check = Checker("loss")
    kind = check.choice("kind", kind, KINDS)
    reduction = check.choice("reduction", reduction, REDUCTIONS)
    given = _KindOptions(channel_axis, label_smoothing, ignore_index, epsilon, delta)
    options = _options(check, kind, given)
    predictions = check.floating("predictions", predictions)
    shape = terms = predictions.shape
    axis = 0
    if kind in (SOFTMAX, COSINE):
        axis = arguments.class_axis(check, "predictions", channel_axis, shape)
        terms = shape[:axis] + shape[axis + 1 :]
    inputs = LossInputs(
        predictions,
        arguments.labels(check, kind, labels, shape, terms, options.ignore_index),
        **_weights(check, kind, weights, shape, terms),
    )
    spec = LossSpec(
        kind=kind,
        real=compute_dtype(*inputs),
        summed=reduction != "none",
        counts=arguments.counts(reduction, weights is not None, ignore_index),
        channel_axis=axis,
        smoothing=options.label_smoothing,
        ignore_index=options.ignore_index,
        epsilon=options.epsilon,
        delta=options.delta,
    )
    inputs = arguments.narrowed(spec.real, inputs)
    return _loss(spec, reduction, check.backend(backend), inputs)
