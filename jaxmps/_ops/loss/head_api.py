"""The public language-model head."""

import functools
from collections.abc import Hashable
from typing import Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..._checks import Checker, compute_dtype
from ..._jax.derivatives import apply
from ..._jax.sharding import sharded_like
from . import arguments
from .head_operation import HeadOperation
from .head_spec import HeadInputs, HeadSpec, Precision
from .reference import counted
from .spec import LossOutputs, LossSpec, Targets


def _shares_of_mean(loss: LossSpec, inputs: HeadInputs) -> jax.Array:
    """The weights over the divisor. Dividing afterwards would take a pass over the gradients."""
    counts = counted(loss, inputs.of_loss) if loss.counts else jnp.ones(inputs.positions, bool)
    divisor = jnp.maximum(counts.sum(dtype=loss.real), 1)
    return inputs.real_weights(loss.real) / divisor


@functools.partial(jax.jit, static_argnums=(0, 1))
def parsed_head(
    call: arguments.EntropyCall, precision: Precision, inputs: HeadInputs
) -> arguments.EntropyResult:
    def measure(loss: LossSpec, targets: Targets) -> LossOutputs[jax.Array]:
        own = inputs._replace(**targets._asdict())
        if loss.summed and call.reduction != "sum":
            own = own._replace(weights=_shares_of_mean(loss, own))
        kept = 0 if loss.summed else own.labels.ndim
        spec = HeadSpec(loss, kept, precision)
        return apply(HeadOperation(spec), own, call.backend)._replace(
            divisor=jnp.ones((), loss.real)
        )

    labels, weights = sharded_like((inputs.labels, inputs.weights), inputs.hidden)
    targets = Targets(labels, weights, inputs.class_weights)
    return call.evaluate(measure, inputs.of_loss.predictions.shape, targets)


def _linear_layer(
    check: Checker, hidden: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    hidden, kernel = check.floating("hidden", hidden), check.floating("kernel", kernel)
    if hidden.ndim == 0:
        raise check.value_error("hidden must have at least 1 axis; got a scalar")
    width = hidden.shape[-1]
    if kernel.ndim != 2 or kernel.shape[0] != width:
        advice = ". For an embedding table, pass its transpose" * (kernel.shape[1:] == (width,))
        raise check.value_error(
            f"kernel must have shape ({width}, classes), for hidden of shape {hidden.shape}; got "
            f"shape {kernel.shape}{advice}"
        )
    if bias is None:
        return hidden, kernel, None
    bias = check.floating("bias", bias)
    if bias.shape != kernel.shape[1:]:
        raise check.value_error(
            f"bias must have shape {kernel.shape[1:]}, one per class; got shape {bias.shape}"
        )
    return hidden, kernel, bias


@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = ...,
    return_logsumexp: Literal[False] = ...,
    **options: Unpack[arguments.EntropyOptions],
) -> jax.Array: ...


@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = ...,
    return_logsumexp: Literal[True],
    **options: Unpack[arguments.EntropyOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = ...,
    return_logsumexp: bool,
    **options: Unpack[arguments.EntropyOptions],
) -> arguments.EntropyResult: ...


def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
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
    """`cross_entropy(hidden @ kernel + bias, labels)`, without ever holding all the logits.

    The logits are made a block of rows at a time. With a scalar result, each block's gradients are
    made at once too, so no product is computed twice. The keywords and the results are those of
    `cross_entropy`.

    Args:
        hidden: Of shape (..., D).
        kernel: Of shape (D, classes); for a tied head, the embedding's transpose. The logits have
            the promoted type of hidden and kernel, so cast both to bfloat16 for fast matmuls.
            The kernel's gradient is summed in at least float32 either way.
        labels: Integer class indices, of shape (...).
        bias: Of shape (classes,). It is rounded to the logits' type.
    """
    check = Checker("linear_cross_entropy")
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
    hidden, kernel, bias = _linear_layer(check, hidden, kernel, bias)
    shape = (*hidden.shape[:-1], kernel.shape[1])
    axis = arguments.class_axis(check, "kernel", -1, shape)
    indices = check.data("labels", labels)
    if indices.shape != shape[:-1] or not jnp.issubdtype(indices.dtype, jnp.integer):
        raise check.value_error(
            f"labels must be integer class indices of shape {shape[:-1]}; got {indices.dtype} of "
            f"shape {indices.shape}"
        )
    weighting = arguments.parse_weights(check, given, shape, axis)
    inputs = HeadInputs(hidden, kernel, bias, arguments.as_int32(indices), *weighting)
    real = compute_dtype(*inputs)
    call = arguments.parse_entropy(check, given, return_logsumexp, real, axis)
    return parsed_head(call, jax.default_matmul_precision.value, arguments.narrowed(real, inputs))
