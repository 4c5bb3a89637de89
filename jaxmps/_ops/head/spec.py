"""What describes a head: its static options, and its arrays."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..loss.reference import stand_in
from ..loss.spec import LossInputs, LossSpec

Precision = str | lax.Precision | lax.DotAlgorithmPreset | None


class ProductGradients(NamedTuple):
    """Those that follow from the logits' gradient, in the arithmetic's type."""

    hidden: jax.Array | None = None
    kernel: jax.Array | None = None
    bias: jax.Array | None = None


OF_PRODUCT = frozenset(ProductGradients._fields)


class HeadInputs(NamedTuple):
    """Axes before the last two of the kernel, or the last of a vector, have size 1."""

    hidden: jax.Array  # (..., D)
    kernel: jax.Array  # (D, classes)
    bias: jax.Array | None
    labels: jax.Array  # broadcasts to (...), as do the weights
    weights: jax.Array | None
    class_weights: jax.Array | None

    @property
    def positions(self) -> tuple[int, ...]:
        return self.hidden.shape[:-1]

    @property
    def logits_dtype(self) -> np.dtype:
        with jax.numpy_dtype_promotion("standard"):
            return jnp.promote_types(self.hidden.dtype, self.kernel.dtype)

    def real_weights(self, real: np.dtype) -> jax.Array:
        if self.weights is None:
            return jnp.ones((1,) * len(self.positions), real)
        return self.weights.astype(real)

    @property
    def of_loss(self) -> LossInputs[jax.Array]:
        """Those of the cross entropy, with a stand-in for the logits."""
        logits = stand_in((*self.positions, self.kernel.shape[-1]))
        labels = jnp.broadcast_to(self.labels, self.positions)
        return LossInputs(logits, labels, self.weights, self.class_weights)


@dataclasses.dataclass(frozen=True)
class HeadSpec:
    loss: LossSpec
    kept_axes: int  # the leading ones of the positions; the terms are summed over the rest
    precision: Precision  # of the matmuls, fixed when the call is traced
    # The inputs whose gradients the forward pass makes, for a cotangent of 1.
    anticipated: frozenset[str] = frozenset()

    @property
    def of_block(self) -> LossSpec:
        """For a matrix of logits."""
        return dataclasses.replace(
            self.loss, summed=False, counts=None, channel_axis=1, returns_logsumexp=True
        )
