"""Three small flax models, with their data and their loss, for `python -m jaxmps --steps`."""

from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

Variables = Mapping[str, optax.Params]

_SIDE, _TOKENS, _VOCABULARY, _CLASSES = 48, 128, 8192, 128


class _MobileNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array, width: int, window: int = 1, groups: int = 1) -> jax.Array:
            x = nn.Conv(width, (window, window), feature_group_count=groups, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=False)(x)

        x = nn.relu6(layer(x, 32, 3))
        for _ in range(2):
            x += layer(nn.relu6(layer(nn.relu6(layer(x, 96)), 96, 3, groups=96)), 32)
        return nn.Dense(_CLASSES)(x.mean((1, 2)))


class _UNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array, width: int) -> jax.Array:
            return nn.silu(nn.GroupNorm(8)(nn.Conv(width, (3, 3))(x)))

        fine = layer(x, 32)
        coarse = layer(layer(nn.max_pool(fine, (2, 2), (2, 2)), 64), 32)
        x = layer(fine + jax.image.resize(coarse, fine.shape, "bilinear"), 32)
        return nn.Dense(_CLASSES)(x)


class _Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x, mask = nn.Embed(_VOCABULARY, 128)(tokens), nn.make_causal_mask(tokens)
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(num_heads=2)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(128)(nn.gelu(nn.Dense(512)(nn.LayerNorm()(x))))
        return nn.Dense(_VOCABULARY, use_bias=False)(nn.LayerNorm()(x))


class Model(NamedTuple):
    module: nn.Module
    example: tuple[int, ...]  # the shape of one input
    classes: int
    labels: tuple[int, ...] = ()  # the shape of one input's labels

    def data(self, batch: int) -> tuple[np.ndarray, np.ndarray]:
        rng, shape = np.random.default_rng(0), (batch, *self.example)
        has_tokens = self.example == self.labels
        x = rng.integers(self.classes, size=shape) if has_tokens else rng.normal(size=shape)
        return x, rng.integers(self.classes, size=(batch, *self.labels))

    def loss(
        self, params: optax.Params, variables: Variables, x: jax.Array, labels: jax.Array
    ) -> tuple[jax.Array, Variables]:
        given = {**variables, "params": params}
        logits, updated = self.module.apply(given, x, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updated


MODELS = {
    "MobileNet": Model(_MobileNet(), (_SIDE, _SIDE, 3), _CLASSES),
    "U-Net": Model(_UNet(), (_SIDE, _SIDE, 3), _CLASSES, (_SIDE, _SIDE)),
    "transformer": Model(_Transformer(), (_TOKENS,), _VOCABULARY, (_TOKENS,)),
}
