"""Single operations, forward plus backward, in jaxmps and in what users have today."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxmps

GROUPS = 32

# Passes over x that the work needs. An image's second read can come from cache.
_PASSES = {"batch norm": 8, "instance norm": 5, "group norm": 5, "cross entropy": 3}
ROW_NORMS = {"layer norm": 5, "RMS norm": 5, "sum, then RMS norm": 8}
_PASSES |= ROW_NORMS

_PLAIN_LOSSES: dict[str, Callable[..., jax.Array]] = {
    "mean_absolute_error": lambda y, t: jnp.abs(y - t),
    "mean_squared_error": optax.squared_error,
    "sigmoid_cross_entropy": optax.sigmoid_binary_cross_entropy,
    "categorical_cross_entropy": lambda y, t: -t * jnp.log(y),
    "hinge": lambda y, t: optax.hinge_loss(y, 2 * t - 1),
    "huber": optax.huber_loss,
    "cosine_distance": lambda y, t: 1 - (y * t).sum(-1),
    "log": lambda y, t: -t * jnp.log(y + 1e-7) - (1 - t) * jnp.log(1 - y + 1e-7),
    "kl_divergence": lambda y, t: optax.kl_divergence(y, t) / y.shape[-1],
}
OTHER_LOSSES = tuple(_PLAIN_LOSSES)


@dataclasses.dataclass(frozen=True)
class Workload:
    operation: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    channel_axis: int = -1
    secondary_shape: tuple[int, ...] | None = None  # for arithmetic

    @property
    def label(self) -> str:
        shapes = (
            [self.shape] if self.secondary_shape is None else [self.shape, self.secondary_shape]
        )
        layout = {-1: " NHWC", 1: " NCHW"}[self.channel_axis] if len(self.shape) == 4 else ""
        sizes = ", ".join("×".join(map(str, shape)) for shape in shapes)  # noqa: RUF001
        return f"{self.operation}{layout * (self.operation in _PASSES)} {sizes} {self.dtype}"

    @property
    def floor_bytes(self) -> int | None:
        passes = _PASSES.get(self.operation)
        return passes and passes * math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    def arrays(self) -> tuple[tuple[Any, ...], tuple[Any, ...], Any]:
        """The arguments to differentiate, the other ones, and the cotangent."""
        keys = iter(jax.random.split(jax.random.key(0), 5))

        def normal(shape: Any, dtype: Any = self.dtype) -> jax.Array:
            return jax.random.normal(next(keys), shape, dtype)

        def uniform(shape: Any) -> jax.Array:
            return jax.random.uniform(next(keys), shape, self.dtype, 0.1, 0.9)

        channels = self.shape[self.channel_axis]
        if self.operation in ROW_NORMS:
            count = 2 if self.operation == "layer norm" else 1
            varied = normal(self.shape), *(normal((channels,), "float32") for _ in range(count))
            if self.operation != "sum, then RMS norm":
                return varied, (), normal(self.shape)
            # The branch's gradient is x's. Returned twice, it would cost a needless copy.
            return varied, (normal(self.shape),), (normal(self.shape), normal(self.shape))
        if self.operation.endswith("norm"):
            parameters = normal((channels,), "float32"), normal((channels,), "float32")
            return (normal(self.shape), *parameters), (), normal(self.shape)
        if self.operation == "cross entropy":
            positions = tuple(
                n for i, n in enumerate(self.shape) if i != self.channel_axis % len(self.shape)
            )
            labels = jax.random.randint(next(keys), positions, 0, channels)
            return (normal(self.shape),), (labels,), jnp.float32(1)
        if self.operation in OTHER_LOSSES:
            return (uniform(self.shape),), (uniform(self.shape),), jnp.float32(1)
        return (uniform(self.shape), uniform(self.secondary_shape)), (), normal(self.shape)

    def with_jaxmps(self, *args: Any) -> Any:
        axis = self.channel_axis
        match self.operation:
            case "batch norm":
                return jaxmps.batch_norm(*args, channel_axis=axis)[0]
            case "instance norm":
                return jaxmps.instance_norm(*args, channel_axis=axis)
            case "group norm":
                return jaxmps.group_norm(*args, num_groups=GROUPS, channel_axis=axis)
            case "layer norm":
                return jaxmps.layer_norm(*args)
            case "RMS norm":
                return jaxmps.rms_norm(*args)
            case "sum, then RMS norm":
                x, gamma, branch = args
                return jaxmps.add_rms_norm(x, branch, gamma)
            case "cross entropy":
                return jaxmps.loss(*args, kind="softmax_cross_entropy", channel_axis=axis)
            case kind if kind in OTHER_LOSSES:
                return jaxmps.loss(*args, kind=kind)
        return getattr(jaxmps, self.operation)(*args)

    def with_xla(self, x: jax.Array, *args: Any) -> Any:
        axis = self.channel_axis
        match self.operation:
            case "batch norm":
                layer: Any = nn.BatchNorm(use_running_average=False, axis=axis, dtype=x.dtype)
            case "instance norm":
                layer = nn.InstanceNorm(feature_axes=axis, epsilon=1e-5, dtype=x.dtype)
            case "group norm":
                layer = nn.GroupNorm(GROUPS, epsilon=1e-5, dtype=x.dtype)
            case "layer norm":
                layer = nn.LayerNorm(epsilon=1e-5, dtype=x.dtype)
            case "RMS norm":
                layer = nn.RMSNorm(epsilon=1e-5, dtype=x.dtype)
            case "sum, then RMS norm":
                total, norm = x + args[1], dataclasses.replace(self, operation="RMS norm")
                return norm.with_xla(total, args[0]), total
            case "cross entropy":
                loss = optax.softmax_cross_entropy_with_integer_labels
                return loss(x.astype("float32"), *args, axis=axis).mean()
            case kind if kind in OTHER_LOSSES:
                return _PLAIN_LOSSES[kind](x.astype("float32"), args[0].astype("float32")).mean()
            case name:
                return getattr(jnp, name)(x, *args)
        variables = {"params": dict(zip(("scale", "bias"), args, strict=False))}
        return layer.apply(variables, x, mutable=["batch_stats"])[0]


def forward_and_backward(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    @jax.jit
    def both(varied: Any, fixed: Any, cotangent: jax.Array) -> Any:
        y, pullback = jax.vjp(lambda *args: function(*args, *fixed), *varied)
        # A network stands between the passes. The residuals stay outside the barrier, so that XLA
        # is free to recompute them.
        y, cotangent = jax.lax.optimization_barrier((y, cotangent))
        return y, pullback(cotangent)

    return both
