"""The training step of a diffusion transformer with adaLN-Zero, as in Peebles and Xie's DiT."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.typing import VariableDict

import jaxmps

from .models import random_variables
from .steps import Model, Objective
from .sublayers import Branch, Dense, attention

_PATCH = 2
_CLASSES = 1000
_TIME_FEATURES = 256


class DiT(nn.Module):
    layers: int
    width: int
    dtype: str
    fused: bool = False

    def dense(self, x: jax.Array, features: int) -> jax.Array:
        return nn.Dense(features, dtype=self.dtype)(x)

    def attend(self, x: jax.Array) -> jax.Array:
        heads = self.dense(x, 3 * self.width).reshape(*x.shape[:2], -1, 64)
        queries, keys, values = jnp.split(heads, 3, 2)
        return attention(queries, keys, values, is_causal=False)

    def expand(self, x: jax.Array) -> jax.Array:
        if not self.fused:
            return nn.gelu(self.dense(x, 4 * self.width))
        inner, bias = Dense(4 * self.width)(x)
        return jaxmps.activate(inner, "gelu", bias=bias)

    def norm(
        self, x: jax.Array, branch: Branch | None, shift: jax.Array, scale: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Adds the branch to x. Returns the modulated norm of the sum, and the sum."""
        if not self.fused:
            x = x if branch is None else x + branch.value()
            norm = nn.LayerNorm(use_bias=False, use_scale=False, dtype=self.dtype)
            return norm(x) * (1 + scale) + shift, x
        if branch is None:
            return jaxmps.layer_norm(x, scale, shift, epsilon=1e-6, gamma_offset=1), x
        return jaxmps.add_layer_norm(
            x,
            branch.values,
            scale,
            shift,
            epsilon=1e-6,
            gamma_offset=1,
            branch_bias=branch.bias,
            branch_scale=branch.gate,
        )

    def modulation(self, condition: jax.Array, count: int) -> list[jax.Array]:
        return jnp.split(self.dense(nn.silu(condition), count * self.width)[:, None], count, -1)

    @nn.compact
    def __call__(self, latents: jax.Array, time: jax.Array, labels: jax.Array) -> jax.Array:
        """Predicts the noise in each patch."""
        x = nn.Conv(self.width, (_PATCH, _PATCH), _PATCH, dtype=self.dtype)(latents)
        x = x.reshape(len(x), -1, self.width)
        x += nn.Embed(x.shape[1], self.width, self.dtype)(jnp.arange(x.shape[1])[None])
        condition = self.dense(nn.silu(self.dense(time, self.width)), self.width)
        condition += nn.Embed(_CLASSES, self.width, self.dtype)(labels)
        branch = None
        for _ in range(self.layers):
            six = self.modulation(condition, 6)
            for sublayer, (shift, scale, gate) in (self.attend, six[:3]), (self.expand, six[3:]):
                y, x = self.norm(x, branch, shift, scale)
                branch = Branch(*Dense(self.width)(sublayer(y)), gate=gate)
        y, _ = self.norm(x, branch, *self.modulation(condition, 2))
        return self.dense(y, _PATCH**2 * latents.shape[-1])


def diffusion_transformer(gpu: bool) -> Model:
    model, batch = (DiT(12, 768, "bfloat16"), 64) if gpu else (DiT(4, 256, "float32"), 8)
    return Model("DiT", functools.partial(dit_objective, model, (batch, 32, 32, 4)))


def dit_objective(model: DiT, shape: tuple[int, ...], fused: bool) -> Objective:
    model, keys = dataclasses.replace(model, fused=fused), jax.random.split(jax.random.key(0), 4)
    batch = (
        jax.random.normal(keys[0], shape, model.dtype),
        jax.random.normal(keys[1], (shape[0], _TIME_FEATURES), model.dtype),
        jax.random.randint(keys[2], shape[:1], 0, _CLASSES),
    )
    result, shapes = jax.eval_shape(model.init_with_output, keys[3], *batch)

    def loss(variables: VariableDict, noise: jax.Array, *batch: jax.Array) -> jax.Array:
        return optax.squared_error(jnp.asarray(model.apply(variables, *batch)), noise).mean()

    noise = jax.random.normal(keys[3], result.shape)
    return Objective(loss, (random_variables(shapes), noise, *batch))
