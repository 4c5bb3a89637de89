"""The public `linear_cross_entropy`: a language model's output layer, or *head*, with its loss."""

import functools
from collections.abc import Hashable
from typing import Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..._checks import Checker
from ..._jax.derivatives import apply
from ..._jax.sharding import sharded_like
from . import arguments
from .head_operation import HeadOperation
from .head_spec import HeadInputs, HeadSpec, Precision
from .reference import counted
from .spec import SOFTMAX, Inputs, LossSpec, Outputs


def _weights_of_mean(loss: LossSpec, inputs: HeadInputs) -> jax.Array:
    """Divides the weights by the mean's divisor, which saves dividing the large gradients later."""
    counts = counted(loss, inputs.of_loss) if loss.counts else jnp.ones(inputs.positions, bool)
    divisor = jnp.maximum(counts.sum(dtype=loss.real), 1)
    return inputs.rows(loss.real).weights / divisor


@functools.partial(jax.jit, static_argnums=(0, 1))
def parsed_head(
    call: arguments.LossCall, precision: Precision, inputs: HeadInputs
) -> arguments.LossResult:
    def run(loss: LossSpec, of_loss: Inputs) -> Outputs:
        local = inputs._replace(labels=of_loss.labels, weights=of_loss.weights)
        if loss.summed and call.reduction != "sum":
            local = local._replace(weights=_weights_of_mean(loss, local))
        spec = HeadSpec(loss, 0 if loss.summed else len(local.positions), precision)
        outputs = apply(HeadOperation(spec), local, call.backend)
        return outputs._replace(divisor=jnp.ones((), loss.real))

    labels, weights = sharded_like((inputs.labels, inputs.weights), inputs.hidden)
    return call.evaluate(run, inputs._replace(labels=labels, weights=weights).of_loss)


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
) -> arguments.LossResult: ...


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

    The logits are computed one block of rows at a time. With a scalar result, the forward pass also
    computes each block's gradients, so no matmul runs twice. The keywords and the results are those
    of `cross_entropy`.

    Args:
        hidden: Of shape (..., D).
        kernel: The layer's weights, of shape (D, classes); for a tied head, the embedding's
            transpose. The logits have the promoted type of hidden and kernel, so cast both to
            bfloat16 for fast matmuls. The gradient is summed in at least float32 either way.
        labels: Integer class indices, of shape (...).
        bias: Of shape (classes,). It is rounded to the logits' type.
    """
    check = Checker("linear_cross_entropy")
    hidden, kernel, bias = _linear_layer(check, hidden, kernel, bias)
    shape = (*hidden.shape[:-1], kernel.shape[1])
    axis = arguments.class_axis(check, "kernel", -1, shape)
    indices = check.data("labels", labels)
    if indices.shape != shape[:-1] or not jnp.issubdtype(indices.dtype, jnp.integer):
        raise check.value_error(
            f"labels must be integer class indices of shape {shape[:-1]}; got {indices.dtype} of "
            f"shape {indices.shape}"
        )
    weighting = arguments.parse_weights(check, weights, class_weights, axis_name, shape, axis)
    inputs = HeadInputs(hidden, kernel, bias, arguments.as_int32(indices), *weighting)
    spec = arguments.parse_spec(
        check, SOFTMAX, inputs, axis, reduction, label_smoothing, ignore_index
    )
    call = arguments.parse_entropy(
        check, spec, reduction, z_loss, soft_cap, return_logsumexp, axis_name, backend
    )
    precision = jax.default_matmul_precision.value
    return parsed_head(call, precision, arguments.narrowed(spec.real, inputs))
