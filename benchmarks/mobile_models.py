"""Networks of depthwise convolutions, in stock flax. With `fused`, they call jaxmps by hand."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
from jax.typing import DTypeLike

import jaxmps
from jaxmps import linen

from .sublayers import Dense

# For each stage: the expansion, width, number of blocks, first stride and window.
MOBILENET_STAGES = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 32, 3, 2, 3),
    (6, 64, 4, 2, 3),
    (6, 96, 3, 1, 3),
    (6, 160, 3, 2, 3),
    (6, 320, 1, 1, 3),
)
EFFICIENTNET_STAGES = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
)
# The width and the number of blocks.
CONVNEXT_STAGES = ((96, 3), (192, 3), (384, 9), (768, 3))


class Depthwise(nn.Module):
    fused: bool
    dtype: DTypeLike
    window: int
    stride: int = 1
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        window, channels = (self.window, self.window), x.shape[-1]
        if not self.fused:
            conv = functools.partial(nn.Conv, use_bias=self.use_bias, dtype=self.dtype)
            return conv(channels, window, self.stride, feature_group_count=channels)(x)
        weights = self.param("kernel", nn.initializers.lecun_normal(), (*window, 1, channels))
        bias = self.param("bias", nn.initializers.zeros, (channels,)) if self.use_bias else None
        return jaxmps.depthwise_conv(x.astype(self.dtype), weights, bias, strides=self.stride)


class MobileNetV2(nn.Module):
    fused: bool
    dtype: DTypeLike

    stages = MOBILENET_STAGES
    activation = "relu6"

    def norm(
        self, x: jax.Array, activation: str | None, residual: jax.Array | None = None
    ) -> jax.Array:
        if self.fused:
            layer = linen.BatchNorm(False, momentum=0.9, dtype=self.dtype, activation=activation)
            return layer(x, residual=residual)
        x = nn.BatchNorm(False, momentum=0.9, dtype=self.dtype)(x)
        x = x if residual is None else x + residual
        return getattr(nn, activation)(x) if activation else x

    def gate(self, x: jax.Array, block_width: int) -> jax.Array:
        return x

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conv = functools.partial(nn.Conv, use_bias=False, dtype=self.dtype)
        x = self.norm(conv(32, (3, 3), 2)(x), self.activation)
        for expansion, width, blocks, first_stride, window in self.stages:
            for stride in [first_stride] + [1] * (blocks - 1):
                y, before = x, x.shape[-1]
                if expansion > 1:
                    y = self.norm(conv(expansion * before, (1, 1))(y), self.activation)
                y = self.norm(Depthwise(self.fused, self.dtype, window, stride)(y), self.activation)
                y = conv(width, (1, 1))(self.gate(y, before))
                x = self.norm(y, None, x if y.shape == x.shape else None)
        x = self.norm(conv(1280, (1, 1))(x), self.activation)
        return nn.Dense(1000, dtype=self.dtype)(x.mean((1, 2)))


class EfficientNetB0(MobileNetV2):
    stages = EFFICIENTNET_STAGES
    activation = "silu"

    def gate(self, x: jax.Array, block_width: int) -> jax.Array:
        """Squeeze and excitation."""
        conv = functools.partial(nn.Conv, kernel_size=(1, 1), dtype=self.dtype)
        squeezed = nn.silu(conv(block_width // 4)(x.mean((1, 2), keepdims=True)))
        return x * nn.sigmoid(conv(x.shape[-1])(squeezed))


class ConvNeXtT(nn.Module):
    fused: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        layer: Callable[..., nn.Module] = linen.LayerNorm if self.fused else nn.LayerNorm
        norm = functools.partial(layer, epsilon=1e-6, dtype=self.dtype)
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        for stage, (width, blocks) in enumerate(CONVNEXT_STAGES):
            if stage == 0:
                x = norm()(nn.Conv(width, (4, 4), 4, dtype=self.dtype)(x))
            else:
                x = nn.Conv(width, (2, 2), 2, dtype=self.dtype)(norm()(x))
            for block in range(blocks):
                y = norm()(Depthwise(self.fused, self.dtype, 7, use_bias=True)(x))
                if self.fused:
                    y, bias = Dense(4 * width)(y)
                    y = jaxmps.activate(y, "gelu_exact", bias=bias)
                else:
                    y = nn.gelu(dense(4 * width)(y), approximate=False)
                y = dense(width)(y)
                scale = self.param(
                    f"scale_{stage}_{block}", nn.initializers.constant(1e-6), (width,)
                )
                x += scale.astype(self.dtype)[None, None, None] * y
        return dense(1000)(norm()(x.mean((1, 2))))
