"""The steps around a loss's operation that all the public functions take."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ..._backends.choice import Request
from ..._jax.derivatives import apply
from ..._jax.sharding import take
from .operation import ClassLoss
from .spec import LossInputs, LossOutputs, LossSpec, has_indices


def checked_indices(labels: jax.Array, classes: int, ignore_index: int | None) -> jax.Array:
    """Shows checkify's index checks a gather by the class indices. XLA folds it away."""
    if classes == 0:
        return labels
    used = labels if ignore_index is None else jnp.where(labels == ignore_index, 0, labels)
    return labels + 0 * take(jnp.zeros(classes, jnp.int32), used)


def over_classes(
    spec: LossSpec, backend: Request, inputs: LossInputs[jax.Array]
) -> LossOutputs[jax.Array]:
    if has_indices(inputs):
        classes = inputs.predictions.shape[spec.channel_axis]
        inputs = inputs._replace(labels=checked_indices(inputs.labels, classes, spec.ignore_index))
    return apply(ClassLoss(spec), inputs, backend)


def reduced(
    reduction: str, outputs: LossOutputs[jax.Array], terms_shape: Sequence[int]
) -> jax.Array:
    if reduction in ("none", "sum"):
        return outputs.value
    divisor = outputs.divisor
    if divisor is None:
        divisor = jnp.asarray(math.prod(terms_shape) * 1.0, outputs.value.dtype)
    return outputs.value / jnp.maximum(lax.stop_gradient(divisor), 1)
