"""The public `loss` and `cross_entropy`."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Literal, Unpack, overload

import jax
from jax.typing import ArrayLike

from ..._checks import Checker
from ..._jax.derivatives import apply
from . import arguments
from .operation import ClassLoss, ElementwiseLoss
from .spec import COSINE, KINDS, SOFTMAX, Inputs, LossInputs, LossSpec, Outputs

_Shape = tuple[int, ...]

# The options of `loss` that apply to only some kinds. The other kinds must leave them at these.
_DEFAULTS = dict(channel_axis=-1, label_smoothing=0.0, ignore_index=None, epsilon=1e-7, delta=1.0)


@functools.partial(jax.jit, static_argnums=0)
def parsed_loss(call: arguments.LossCall, inputs: Inputs) -> arguments.LossResult:
    def run(spec: LossSpec, inputs: Inputs) -> Outputs:
        if spec.kind in (SOFTMAX, COSINE):
            return apply(ClassLoss(spec), inputs, call.backend)
        return apply(ElementwiseLoss(spec), inputs, call.backend)

    return call.evaluate(run, inputs)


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


def _check_options_apply(check: Checker, kind: str, **options: float | None) -> None:
    for name, value in options.items():
        if value != _DEFAULTS[name] and name not in KINDS[kind]:
            kinds = " and ".join(repr(other) for other in KINDS if name in KINDS[other])
            raise check.value_error(
                f"{name} applies only to {kinds}; got {name}={value} with kind={kind!r}"
            )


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
    """A weighted loss, differentiable with respect to the predictions, float labels and weights.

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
    channel_axis = check.integer("channel_axis", channel_axis)
    epsilon, delta = check.number("epsilon", epsilon, low=0), check.number("delta", delta, low=0)
    _check_options_apply(check, kind, channel_axis=channel_axis, epsilon=epsilon, delta=delta)
    predictions = check.floating("predictions", predictions)
    shape = terms = predictions.shape
    axis = 0
    if kind in (SOFTMAX, COSINE):
        axis = arguments.class_axis(check, "predictions", channel_axis, shape)
        terms = shape[:axis] + shape[axis + 1 :]
    labels = arguments.labels(check, kind, labels, shape, terms)
    inputs = LossInputs(predictions, labels, **_weights(check, kind, weights, shape, terms))
    spec = arguments.parse_spec(check, kind, inputs, axis, reduction, label_smoothing, ignore_index)
    _check_options_apply(
        check, kind, label_smoothing=spec.smoothing, ignore_index=spec.ignore_index
    )
    spec = dataclasses.replace(spec, epsilon=epsilon, delta=delta)
    call = arguments.LossCall(spec, reduction, (), check.backend(backend))
    return parsed_loss(call, arguments.narrowed(spec.real, inputs))


@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    channel_axis: int = ...,
    return_logsumexp: Literal[False] = ...,
    **options: Unpack[arguments.EntropyOptions],
) -> jax.Array: ...


@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    channel_axis: int = ...,
    return_logsumexp: Literal[True],
    **options: Unpack[arguments.EntropyOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    channel_axis: int = ...,
    return_logsumexp: bool,
    **options: Unpack[arguments.EntropyOptions],
) -> arguments.LossResult: ...


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    channel_axis: int = -1,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    return_logsumexp: bool = False,
    axis_name: Hashable | None = None,
    backend: str | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Softmax cross entropy, differentiable with respect to the logits, dense labels and weights.

    A position's term is `weight * (z_loss * logsumexp**2 - sum(class_weights * labels * log p))`.

    Args:
        logits: A logit of -inf rules its class out.
        labels: Integer class indices, of the logits' shape without `channel_axis`; one out of range
            gives NaN. Or floats of the logits' shape.
        channel_axis: The axis of the classes.
        weights: One per position, or a shape that broadcasts to that. A weight of 0 gives a term of
            0, whatever the logits and the label hold.
        class_weights: Of shape (classes,).
        reduction: "none", "sum", "mean" (over the positions that are not ignored) or
            "sum_by_nonzero_weights", as in `loss`. For a mean over a mask, use the last.
        label_smoothing: The fraction of each label that is spread over all classes.
        ignore_index: A class index whose terms are 0 and not counted.
        z_loss: Keeps the logits from drifting; 1e-4 is usual.
        soft_cap: With `c`, the logits become `c * tanh(logits / c)`, except that -inf stays -inf.
        return_logsumexp: Whether to return each position's log-sum-exp too, after any cap.
        axis_name: The shard_map axis over which the classes are split, in order. Indices count
            through all shards; dense labels are split like the logits; class weights may be either.
        backend: One of `jaxmps.backends()`; by default JAXMPS_BACKEND, or else the best here.

    Returns:
        A scalar, or the terms for "none": float32, or float64 if an input is. With
        `return_logsumexp`, a pair of that and the log-sum-exp. Both are differentiable.
    """
    check = Checker("cross_entropy")
    logits = check.floating("logits", logits)
    shape = logits.shape
    axis = arguments.class_axis(check, "logits", channel_axis, shape)
    terms = shape[:axis] + shape[axis + 1 :]
    inputs = LossInputs(
        logits,
        arguments.labels(check, SOFTMAX, labels, shape, terms),
        *arguments.parse_weights(check, weights, class_weights, axis_name, shape, axis),
    )
    spec = arguments.parse_spec(
        check, SOFTMAX, inputs, axis, reduction, label_smoothing, ignore_index
    )
    call = arguments.parse_entropy(
        check, spec, reduction, z_loss, soft_cap, return_logsumexp, axis_name, backend
    )
    return parsed_loss(call, arguments.narrowed(spec.real, inputs))
