"""Language models' training steps: with flax's norms and optax's loss, and with ours."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxmps

from .models import random_variables
from .steps import Model, Objective, Step

_HEAD_WIDTH = 64


def _head_loss(fused: bool, hidden: jax.Array, weights: jax.Array, labels: jax.Array) -> jax.Array:
    weights = weights.astype(hidden.dtype)
    if fused:
        return jaxmps.linear_cross_entropy(hidden, weights, labels)
    logits = (hidden @ weights).astype("float32")
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class AddNorm(nn.Module):
    """Adds a branch to the residual stream. Returns the norm of the sum, and the sum."""

    is_llama: bool
    fused: bool

    @nn.compact
    def __call__(self, x: jax.Array, branch: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        names = ["scale"] if self.is_llama else ["scale", "bias"]
        params = {name: self.param(name, nn.initializers.ones, x.shape[-1:]) for name in names}
        if self.fused and branch is not None:
            add_norm = jaxmps.add_rms_norm if self.is_llama else jaxmps.add_layer_norm
            return add_norm(x, branch, *params.values())
        x = x if branch is None else x + branch
        if self.fused:
            return (jaxmps.rms_norm if self.is_llama else jaxmps.layer_norm)(x, *params.values()), x
        layer = (nn.RMSNorm if self.is_llama else nn.LayerNorm)(1e-5, x.dtype, parent=None)
        return layer.apply({"params": params}, x), x


class Transformer(nn.Module):
    """GPT-2 with tied embeddings, or a Llama-like model with RMS norm, SwiGLU and no biases."""

    is_llama: bool
    layers: int
    width: int
    classes: int
    tokens: tuple[int, int]
    dtype: str
    fused: bool = False

    def attend(self, x: jax.Array, dense: Callable[[int], nn.Dense]) -> jax.Array:
        heads = dense(3 * self.width)(x).reshape(*x.shape[:2], -1, _HEAD_WIDTH)
        implementation: Any = "cudnn" if self.dtype == "bfloat16" else None
        mixed = jax.nn.dot_product_attention(
            *jnp.split(heads, 3, 2), is_causal=True, implementation=implementation
        )
        return dense(self.width)(mixed.reshape(x.shape))

    def feed_forward(self, x: jax.Array, dense: Callable[[int], nn.Dense]) -> jax.Array:
        inner = dense(4 * self.width)(x)
        inner = nn.silu(inner) * dense(4 * self.width)(x) if self.is_llama else nn.gelu(inner)
        return dense(self.width)(inner)

    @nn.compact
    def __call__(self, tokens: jax.Array, labels: jax.Array) -> jax.Array:
        dense = functools.partial(nn.Dense, use_bias=not self.is_llama, dtype=self.dtype)
        norm = functools.partial(AddNorm, self.is_llama, self.fused)
        embed = nn.Embed(self.classes, self.width, self.dtype)
        x, branch = embed(tokens), None
        if not self.is_llama:
            x += nn.Embed(self.tokens[1], self.width, self.dtype)(jnp.arange(self.tokens[1])[None])
        for sublayer in [self.attend, self.feed_forward] * self.layers:
            y, x = norm()(x, branch)
            branch = sublayer(y, dense)
        weights = embed.embedding.T
        if self.is_llama:
            weights = self.param("head", nn.initializers.zeros, weights.shape)
        return _head_loss(self.fused, norm()(x, branch)[0], weights, labels)


def language_models(gpu: bool) -> list[Model]:
    if gpu:
        gpt2 = Transformer(False, 12, 768, 50257, (16, 1024), "bfloat16")
        llama = Transformer(True, 8, 1024, 151936, (16, 1024), "bfloat16")
    else:
        gpt2 = Transformer(False, 4, 256, 50257, (8, 256), "float32")
        llama = Transformer(True, 4, 256, 32000, (8, 256), "float32")
    padded = dataclasses.replace(gpt2, classes=50304)
    models = {"GPT-2": gpt2, "GPT-2, padded to 50304 classes": padded, "Llama-like": llama}
    return [Model(name, functools.partial(language_objective, m)) for name, m in models.items()]


def language_objective(model: Transformer, fused: bool) -> Objective:
    model = dataclasses.replace(model, fused=fused)
    tokens, labels = jax.random.randint(jax.random.key(0), (2, *model.tokens), 0, model.classes)
    variables = random_variables(jax.eval_shape(model.init, jax.random.key(0), tokens, labels))
    return Objective(model.apply, (variables, tokens, labels))


def head_sizes(gpu: bool) -> list[tuple[tuple[int, int, int], str]]:
    """Each shape is (rows, width, classes). The second has ten times the rows of the first."""
    if gpu:
        return [((rows, 768, 50257), "bfloat16") for rows in (8192, 81920)]
    return [((rows, 128, 16000), "float32") for rows in (1024, 10240)]


def head_step(rows: int, width: int, classes: int, dtype: str, fused: bool) -> Step:
    keys = jax.random.split(jax.random.key(0), 3)
    hidden = jax.random.normal(keys[0], (rows, width), dtype)
    weights = jax.random.normal(keys[1], (width, classes)) * width**-0.5
    args = hidden, weights, jax.random.randint(keys[2], (rows,), 0, classes)
    gradients = jax.value_and_grad(functools.partial(_head_loss, fused), (0, 1))
    lowered = jax.jit(gradients).lower(*args)
    return Step(lowered, lowered.compile(), args)
