"""Networks that pool, upsample and pad, in stock flax. With `fused`, they call jaxmps by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxmps
from jaxmps import linen


def _doubled(x: jax.Array, method: str, fused: bool) -> jax.Array:
    if fused:
        return jaxmps.upsample(x, 2, method=method)
    batch, rows, columns, channels = x.shape
    return jax.image.resize(x, (batch, 2 * rows, 2 * columns, channels), method)


class StyleTransfer(nn.Module):
    """The network of Johnson, Alahi and Fei-Fei (2016), with instance norm and upsampling."""

    fused: bool
    dtype: DTypeLike

    def conv(self, x: jax.Array, width: int, window: int = 3, stride: int = 1) -> jax.Array:
        pairs = [(window // 2, window // 2)] * 2
        x = jaxmps.pad(x, pairs) if self.fused else jnp.pad(x, [(0, 0), *pairs, (0, 0)], "reflect")
        return nn.Conv(width, (window, window), stride, "VALID", use_bias=False, dtype=self.dtype)(
            x
        )

    def norm(self, x: jax.Array, residual: jax.Array | None = None) -> jax.Array:
        """It ends with the residual if there is one, and otherwise with a ReLU."""
        if self.fused:
            activation = "relu" if residual is None else None
            return linen.InstanceNorm(activation=activation, dtype=self.dtype)(x, residual=residual)
        x = nn.InstanceNorm(dtype=self.dtype)(x)
        return nn.relu(x) if residual is None else x + residual

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.norm(self.conv(x, 32, 9))
        for width in (64, 128):
            x = self.norm(self.conv(x, width, stride=2))
        for _ in range(5):
            x = self.norm(self.conv(self.norm(self.conv(x, 128)), 128), residual=x)
        for width in (64, 32):
            x = self.norm(self.conv(_doubled(x, "nearest", self.fused), width))
        return self.conv(x, 3, 9)


class PoolingUNet(nn.Module):
    """A U-Net for segmentation, with batch norm, max pooling and bilinear upsampling."""

    fused: bool
    dtype: DTypeLike
    widths: tuple[int, ...] = (32, 64, 128, 256)

    def block(self, x: jax.Array, width: int) -> jax.Array:
        for _ in range(2):
            x = nn.Conv(width, (3, 3), use_bias=False, dtype=self.dtype)(x)
            if self.fused:
                x = linen.BatchNorm(False, momentum=0.9, dtype=self.dtype, activation="relu")(x)
            else:
                x = nn.relu(nn.BatchNorm(False, momentum=0.9, dtype=self.dtype)(x))
        return x

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        skips, max_pool = [], jaxmps.max_pool if self.fused else nn.max_pool
        for width in self.widths[:-1]:
            skips.append(self.block(x, width))
            x = max_pool(skips[-1], (2, 2), (2, 2))
        x = self.block(x, self.widths[-1])
        for skip in reversed(skips):
            x = jnp.concatenate([_doubled(x, "bilinear", self.fused), skip], -1)
            x = self.block(x, skip.shape[-1])
        return nn.Conv(21, (1, 1), dtype=self.dtype)(x)
