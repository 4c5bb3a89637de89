"""Whole training steps: the same networks with flax's layers and with jaxmps's fused ones."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmps
from jaxmps import linen

from .mobile_models import ConvNeXtT, EfficientNetB0, MobileNetV2
from .resizing_models import PoolingUNet, StyleTransfer
from .steps import Model, Objective
from .workloads import Workload


class ResNet50(nn.Module):
    fused: bool
    dtype: Any

    def norm(self, x: jax.Array, relu: bool = True, residual: Any = None) -> jax.Array:
        options: Any = dict(use_running_average=False, momentum=0.9, dtype=self.dtype)
        if self.fused:
            return linen.BatchNorm(activation="relu" if relu else None, **options)(
                x, residual=residual
            )
        x = nn.BatchNorm(**options)(x)
        x = x if residual is None else x + residual
        return nn.relu(x) if relu else x

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conv = functools.partial(nn.Conv, use_bias=False, dtype=self.dtype)
        x = self.norm(conv(64, (7, 7), 2, [(3, 3), (3, 3)])(x))
        x = (jaxmps.max_pool if self.fused else nn.max_pool)(x, (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate([3, 4, 6, 3]):
            width = 64 << stage
            for block in range(blocks):
                stride = 2 if stage > 0 and block == 0 else 1
                y = self.norm(conv(width, (1, 1))(x))
                y = self.norm(conv(width, (3, 3), stride)(y))
                if block == 0:
                    x = self.norm(conv(4 * width, (1, 1), stride)(x), relu=False)
                x = self.norm(conv(4 * width, (1, 1))(y), residual=x)
        return nn.Dense(1000, dtype=self.dtype)(x.mean((1, 2)))


class UNet(nn.Module):
    fused: bool
    dtype: Any
    widths: tuple[int, ...] = (64, 128, 256, 512)

    def block(self, x: jax.Array, width: int) -> jax.Array:
        for _ in range(2):
            x = nn.Conv(width, (3, 3), use_bias=False, dtype=self.dtype)(x)
            if self.fused:
                x = linen.GroupNorm(32, activation="silu", dtype=self.dtype)(x)
            else:
                x = nn.silu(nn.GroupNorm(32, dtype=self.dtype)(x))
        return x

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        skips = []
        for width in self.widths[:-1]:
            skips.append(self.block(x, width))
            x = nn.avg_pool(skips[-1], (2, 2), (2, 2))
        x = self.block(x, self.widths[-1])
        for skip in reversed(skips):
            x = nn.Conv(skip.shape[-1], (1, 1), dtype=self.dtype)(x).repeat(2, 1).repeat(2, 2)
            x = self.block(jnp.concatenate([x, skip], -1), skip.shape[-1])
        return nn.Dense(21, dtype=self.dtype)(x)


class Denoiser(nn.Module):
    """Residual blocks of a diffusion model, with a time embedding for each image and channel."""

    fused: bool
    dtype: Any
    widths: tuple[int, ...] = (128, 128, 256, 256)

    def layer(self, x: jax.Array, width: int) -> jax.Array:
        if self.fused:
            x = linen.GroupNorm(32, activation="silu", dtype=self.dtype)(x)
        else:
            x = nn.silu(nn.GroupNorm(32, dtype=self.dtype)(x))
        return nn.Conv(width, (3, 3), dtype=self.dtype)(x)

    @nn.compact
    def __call__(self, x: jax.Array, time: jax.Array) -> jax.Array:
        x = nn.Conv(self.widths[0], (3, 3), dtype=self.dtype)(x)
        for width in self.widths:
            if width != x.shape[-1]:
                x = nn.Conv(width, (3, 3), 2, dtype=self.dtype)(x)
            y = self.layer(x, width) + nn.Dense(width, dtype=self.dtype)(time)[:, None, None]
            x += self.layer(y, width)
        return nn.Conv(3, (3, 3), dtype=self.dtype)(x)


def image_models(gpu: bool) -> list[Model]:
    dtype = "bfloat16" if gpu else "float32"
    shapes = {
        ResNet50: (128, 224, 224, 3) if gpu else (8, 128, 128, 3),
        **dict.fromkeys(
            [MobileNetV2, EfficientNetB0, ConvNeXtT],
            (128, 224, 224, 3) if gpu else (4, 128, 128, 3),
        ),
        UNet: (16, 256, 256, 3) if gpu else (2, 64, 64, 3),
        **dict.fromkeys(
            [PoolingUNet, StyleTransfer], (32, 256, 256, 3) if gpu else (2, 128, 128, 3)
        ),
    }
    without_peer = UNet, PoolingUNet, StyleTransfer
    noisy = (32, 128, 128, 3) if gpu else (2, 32, 32, 3)
    return [
        *(
            Model(
                Workload(network.__name__, shape, dtype).label,
                functools.partial(image_objective, network, shape, dtype),
                None if network in without_peer else (network.__name__, shape),
            )
            for network, shape in shapes.items()
        ),
        Model(
            Workload("Denoiser", noisy, dtype).label,
            functools.partial(denoising_objective, noisy, dtype),
        ),
    ]


def random_variables(shapes: Any) -> Any:
    """Draws them with NumPy, because `model.init` would take as long to compile as the step."""

    def draw(path: Any, like: Any) -> jax.Array:
        fan_in = like.shape[-1] if path[-1].key == "embedding" else like.size // like.shape[-1]
        deviation = 0.1 if like.ndim == 1 else fan_in**-0.5
        mean = float(path[-1].key in ("scale", "var"))
        noise = np.random.default_rng(0).standard_normal(like.shape, np.float32)
        return jnp.asarray(mean + deviation * noise, like.dtype)

    return jax.tree.map_with_path(draw, shapes)


def image_objective(network: type, shape: tuple[int, ...], dtype: str, fused: bool) -> Objective:
    """The loss function also returns the updated running statistics.

    A style-transfer network is trained to reproduce its input, and the others to classify.
    """
    model, key = network(fused, dtype), jax.random.key(0)
    images = jax.random.normal(key, shape, dtype)
    logits, shapes = jax.eval_shape(model.init_with_output, key, images)
    labels = jax.random.randint(key, logits.shape[:-1], 0, logits.shape[-1])

    variables = random_variables(shapes)

    def loss(params: Any, statistics: Any, images: jax.Array, labels: jax.Array) -> Any:
        logits, updated = model.apply(
            {"params": params, **statistics}, images, mutable=["batch_stats"]
        )
        if network is StyleTransfer:
            errors = optax.squared_error(logits.astype("float32"), images.astype("float32"))
            return errors.mean(), updated
        if fused:
            return jaxmps.loss(logits, labels, kind="softmax_cross_entropy"), updated
        terms = optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), labels)
        return terms.mean(), updated

    return Objective(loss, (variables.pop("params"), variables, images, labels), has_aux=True)


def denoising_objective(shape: tuple[int, ...], dtype: str, fused: bool) -> Objective:
    model, keys = Denoiser(fused, dtype), jax.random.split(jax.random.key(0), 3)
    images = jax.random.normal(keys[0], shape, dtype)
    time = jax.random.normal(keys[1], (len(images), 256), dtype)
    result, shapes = jax.eval_shape(model.init_with_output, keys[2], images, time)
    noise = jax.random.normal(keys[2], result.shape)

    def loss(variables: Any, images: jax.Array, time: jax.Array, noise: jax.Array) -> jax.Array:
        return optax.squared_error(jnp.asarray(model.apply(variables, images, time)), noise).mean()

    return Objective(loss, (random_variables(shapes), images, time, noise))
