"""The public softmax cross entropy."""

import functools
from collections.abc import Hashable
from typing import Literal, Unpack, overload

import jax
from jax.typing import ArrayLike

from ..._checks import Checker, compute_dtype
from ..._jax.derivatives import apply
from . import arguments
from .operation import ClassLoss
from .spec import SOFTMAX, LossInputs, LossOutputs, LossSpec, Targets


@functools.partial(jax.jit, static_argnums=0)
def parsed_cross_entropy(
    call: arguments.EntropyCall, inputs: LossInputs[jax.Array]
) -> arguments.EntropyResult:
    def measure(spec: LossSpec, targets: Targets) -> LossOutputs[jax.Array]:
        return apply(ClassLoss(spec), LossInputs(inputs.predictions, *targets), call.backend)

    return call.evaluate(measure, inputs.predictions.shape, Targets(*inputs[1:]))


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
) -> arguments.EntropyResult: ...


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
    """Softmax cross entropy, differentiable in the logits, dense labels and both kinds of weights.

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
        label_smoothing: The share of each label that is spread over all classes.
        ignore_index: A class index whose terms are 0 and not counted.
        z_loss: Keeps the logits from drifting; 1e-4 is usual.
        soft_cap: With `c`, the logits become `c * tanh(logits / c)`, except that -inf stays -inf.
        return_logsumexp: Whether to return each position's log-sum-exp too, after any cap.
        axis_name: The shard_map axis over which the classes are split, in order. Indices count
            through all shards; dense labels are split like the logits; class weights may be either.
        backend: One of `jaxmps.backends()`; by default JAXMPS_BACKEND, or else the best here.

    Returns:
        A scalar, or the terms for "none": float32, or float64 if an input is. With
        `return_logsumexp`, that and the log-sum-exp, both differentiable.
    """
    check = Checker("cross_entropy")
    given = arguments.EntropyOptions(
        weights=weights,
        class_weights=class_weights,
        reduction=reduction,
        label_smoothing=label_smoothing,
        ignore_index=ignore_index,
        z_loss=z_loss,
        soft_cap=soft_cap,
        axis_name=axis_name,
        backend=backend,
    )
    logits = check.floating("logits", logits)
    shape = logits.shape
    axis = arguments.class_axis(check, "logits", channel_axis, shape)
    ignored = arguments.parse_ignore_index(check, ignore_index)
    inputs = LossInputs(
        logits,
        arguments.labels(check, SOFTMAX, labels, shape, shape[:axis] + shape[axis + 1 :], ignored),
        *arguments.parse_weights(check, given, shape, axis),
    )
    real = compute_dtype(*inputs)
    call = arguments.parse_entropy(check, given, return_logsumexp, real, axis)
    return parsed_cross_entropy(call, arguments.narrowed(real, inputs))
