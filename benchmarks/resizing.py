"""Pooling, upsampling and padding as workloads. Their images are channels-last."""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxmps

from .workloads import Workload

POOLS = ("max pool", "average pool")
UPSAMPLINGS = ("nearest", "bilinear")
PADDING = "reflect padding"


@dataclasses.dataclass(frozen=True)
class Resizing(Workload):
    """`window` is a pool's window, an upsampling's factor, or the padding on each side."""

    @property
    def label(self) -> str:
        name = f"{self.operation} by {self.window}"
        if self.operation in POOLS:
            name = f"{self.operation} {self.window_label}"
        return f"{name} {'×'.join(map(str, self.shape))} {self.dtype}"  # noqa: RUF001

    @property
    def result_shape(self) -> tuple[int, ...]:
        return jax.eval_shape(self._in_xla, jax.ShapeDtypeStruct(self.shape, self.dtype)).shape

    @property
    def traffic_bytes(self) -> int:
        """For x, y and their gradients. A max pool's saved bytes are left out."""
        elements = 2 * (math.prod(self.shape) + math.prod(self.result_shape))
        return elements * jnp.dtype(self.dtype).itemsize

    def arrays(self) -> tuple[tuple[jax.Array], tuple[()], jax.Array]:
        keys = jax.random.split(jax.random.key(0))
        x = jax.random.normal(keys[0], self.shape, self.dtype)
        return (x,), (), jax.random.normal(keys[1], self.result_shape, self.dtype)

    def _in_jaxmps(self, *args: jax.Array) -> jax.Array:
        (x,), backend = args, self.backend
        if self.operation in POOLS:
            pool = jaxmps.max_pool if self.operation == "max pool" else jaxmps.avg_pool
            return pool(x, self.window, self.stride, "SAME", backend=backend)
        if self.operation in UPSAMPLINGS:
            return jaxmps.upsample(x, self.window, method=self.operation, backend=backend)
        return jaxmps.pad(x, self.window, backend=backend)

    def _in_xla(self, x: jax.Array, *args: jax.Array) -> jax.Array:
        batch, *pixels, channels = x.shape
        if self.operation in POOLS:
            pool = nn.max_pool if self.operation == "max pool" else nn.avg_pool
            return pool(x, (self.window,) * len(pixels), (self.stride,) * len(pixels), "SAME")
        if self.operation in UPSAMPLINGS:
            shape = (batch, *(size * self.window for size in pixels), channels)
            return jax.image.resize(x, shape, self.operation)
        return jnp.pad(x, [(0, 0), *[(self.window,) * 2] * len(pixels), (0, 0)], "reflect")
