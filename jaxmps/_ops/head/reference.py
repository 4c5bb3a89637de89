"""The head in plain JAX: its specification, and the source of tangents and higher derivatives."""

import jax
import jax.numpy as jnp
from jax import lax

from ..loss.reference import over_classes
from ..loss.spec import LossInputs, LossOutputs
from .blocks import Blocks, Rows, reduced, rows_of
from .spec import HeadInputs, HeadSpec

_BLOCK_ROWS = 512


def block_loss(
    spec: HeadSpec, logits: jax.Array, rows: Rows, class_weights: jax.Array | None
) -> LossOutputs[jax.Array]:
    by_class = None if class_weights is None else class_weights.reshape(1, logits.shape[1])
    return over_classes(spec.of_block, LossInputs(logits, rows.labels, rows.weights, by_class))[0]


def outputs(spec: HeadSpec, inputs: HeadInputs) -> LossOutputs[jax.Array]:
    real, dtype = spec.loss.real, inputs.logits_dtype

    # Widened outside the loop, so that their gradients are summed in that type.
    def widened(vector: jax.Array | None) -> jax.Array | None:
        return None if vector is None else vector.astype(real).reshape(vector.shape[-1:])

    kernel = inputs.kernel.astype(real).reshape(inputs.kernel.shape[-2:])
    bias, class_weights = widened(inputs.bias), widened(inputs.class_weights)

    def rounded(exact: jax.Array) -> jax.Array:
        """To the logits' type. Derivatives pass unrounded, or small ones could underflow."""
        if dtype == real:
            return exact
        error = lax.stop_gradient(exact.astype(dtype).astype(real) - exact)
        return exact + jnp.where(jnp.isnan(error), 0, error)

    @jax.checkpoint
    def block(rows: Rows) -> LossOutputs[jax.Array]:
        logits = rounded(jnp.dot(rows.hidden.astype(real), kernel, precision=spec.precision))
        if bias is not None:
            logits = rounded(logits + rounded(bias)[None])
        return block_loss(spec, logits, rows, class_weights)

    blocks = Blocks.of_at_most(_BLOCK_ROWS, inputs.positions)
    return reduced(spec, blocks.join(lax.map(block, blocks.cut(rows_of(spec, inputs)))))
