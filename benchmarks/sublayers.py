"""The parts that the benchmark's transformers share."""

from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp


class Branch(NamedTuple):
    """A sublayer's result, before the steps that a fused norm would take over."""

    values: jax.Array
    bias: jax.Array | None = None
    gate: jax.Array | None = None
    kept: jax.Array | None = None  # dropout's mask
    keep_rate: float = 1.0

    def value(self) -> jax.Array:
        """Takes those steps as flax's layers do."""
        y = self.values
        if self.bias is not None:
            y += jnp.expand_dims(self.bias.astype(y.dtype), range(y.ndim - 1))
        y = y if self.gate is None else self.gate * y
        return y if self.kept is None else jnp.where(self.kept, y / self.keep_rate, 0)


class Dense(nn.Module):
    """Returns a dense layer's matmul, and the bias that is still to be added.

    It has the name of flax's layer, so that a model has the same parameters with either.
    """

    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        return x @ kernel.astype(x.dtype), self.param("bias", nn.initializers.zeros, self.features)


def attention(queries: jax.Array, keys: jax.Array, values: jax.Array, is_causal: bool) -> jax.Array:
    """Takes arrays of (batch, length, heads, width), and joins the result's heads."""
    implementation: Literal["cudnn"] | None = "cudnn" if queries.dtype == "bfloat16" else None
    mixed = jax.nn.dot_product_attention(
        queries, keys, values, is_causal=is_causal, implementation=implementation
    )
    return mixed.reshape(*mixed.shape[:2], -1)
