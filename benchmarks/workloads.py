"""Single operations with their gradients, written with jaxmps and with flax or optax."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxmps

# How often the forward and backward passes together read or write an array of x's size. An image or
# a row can stay on chip between its statistics and its output, so it counts as read once in each
# pass. A whole batch seldom can, so batch norm's inputs count twice.
IMAGE_NORMS = {"batch norm": 8, "frozen batch norm": 5, "instance norm": 5, "group norm": 5}
ROW_NORMS = {"layer norm": 5, "RMS norm": 5, "sum, then RMS norm": 8}
TRANSFERS = IMAGE_NORMS | ROW_NORMS | {"cross entropy": 3, "soft cross entropy": 5}
DEPTHWISE = "depthwise"
ARITHMETIC = ("add", "subtract", "multiply", "divide")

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
    groups: int = 32  # for group norm
    is_mapped: bool = False  # by `vmap` over axis 0; not for norms
    activation: str | None = None  # a name in `jax.nn`, for image norms
    backend: str | None = None
    window: int = 3  # for depthwise convolution, along each spatial axis
    stride: int = 1

    @property
    def label(self) -> str:
        shapes = filter(None, [self.shape, self.secondary_shape])
        has_layout = len(self.shape) == 4 and self.operation in TRANSFERS
        layout = {-1: " NHWC", 1: " NCHW"}[self.channel_axis] if has_layout else ""
        sizes = ", ".join("×".join(map(str, shape)) for shape in shapes)  # noqa: RUF001
        groups = f" in {self.groups}" * (self.operation == "group norm" and self.groups != 32)
        name = ", ".join(filter(None, [self.operation, self.activation]))
        if self.operation == DEPTHWISE:
            name += f" {self.window_label}"
        return f"{'vmap of ' * self.is_mapped}{name}{layout} {sizes}{groups} {self.dtype}"

    @property
    def window_label(self) -> str:
        sizes = "×".join(map(str, self.weights_shape[:-2]))  # noqa: RUF001
        return sizes + f", stride {self.stride}," * (self.stride > 1)

    @property
    def traffic_bytes(self) -> int:
        """The bytes that it typically reads and writes, or 0 if that is not known."""
        elements = TRANSFERS.get(self.operation, 0) * math.prod(self.shape)
        if self.operation == DEPTHWISE:
            elements = 3 * math.prod(self.shape) + 2 * math.prod(self.strided_shape)
        return elements * jnp.dtype(self.dtype).itemsize

    @property
    def weights_shape(self) -> tuple[int, ...]:
        return (*[self.window] * (len(self.shape) - 2), 1, self.shape[-1])

    @property
    def strided_shape(self) -> tuple[int, ...]:
        batch, *pixels, channels = self.shape
        return (batch, *(math.ceil(size / self.stride) for size in pixels), channels)

    @property
    def wide_dtype(self) -> str:
        """The dtype of the parameters and of the arithmetic."""
        return "float64" if self.dtype == "float64" else "float32"

    def arrays(self) -> tuple[tuple[Any, ...], tuple[Any, ...], Any]:
        """The arguments to differentiate, the other ones, and the cotangent."""
        keys = iter(jax.random.split(jax.random.key(0), 6))

        def normal(shape: Any, dtype: Any = self.dtype) -> jax.Array:
            return jax.random.normal(next(keys), shape, dtype)

        def uniform(shape: Any, dtype: Any = self.dtype) -> jax.Array:
            return jax.random.uniform(next(keys), shape, dtype, 0.1, 0.9)

        channels = self.shape[self.channel_axis]
        if self.operation == DEPTHWISE:
            return (normal(self.shape), normal(self.weights_shape)), (), normal(self.strided_shape)
        if self.operation.endswith("norm"):
            count = 1 if "RMS" in self.operation else 2
            varied = (
                normal(self.shape),
                *(normal((channels,), self.wide_dtype) for _ in range(count)),
            )
            if self.operation == "sum, then RMS norm":
                # The branch's gradient is x's. Returned twice, it would cost a needless copy.
                return varied, (normal(self.shape),), (normal(self.shape), normal(self.shape))
            count = 2 if self.operation == "frozen batch norm" else 0
            statistics = tuple(uniform((channels,), self.wide_dtype) for _ in range(count))
            return varied, statistics, normal(self.shape)
        one = jnp.ones(self.shape[: self.is_mapped], self.wide_dtype)
        if self.operation == "cross entropy":
            positions = tuple(
                n for i, n in enumerate(self.shape) if i != self.channel_axis % len(self.shape)
            )
            labels = jax.random.randint(next(keys), positions, 0, channels, "int32")
            return (normal(self.shape),), (labels,), one
        if self.operation in (*OTHER_LOSSES, "soft cross entropy"):
            return (uniform(self.shape),), (uniform(self.shape),), one
        return (uniform(self.shape), uniform(self.secondary_shape)), (), normal(self.shape)

    def _mapped(self, function: Callable[..., Any], *args: jax.Array) -> Any:
        if not self.is_mapped:
            return function(*args)
        axes = [0 if len(x) == self.shape[0] else None for x in args]
        given = (x[0] if axis is None else x for x, axis in zip(args, axes, strict=True))
        return jax.vmap(function, axes)(*given)

    def with_jaxmps(self, *args: jax.Array) -> Any:
        return self._mapped(self._in_jaxmps, *args)

    def with_xla(self, *args: jax.Array) -> Any:
        return self._mapped(self._in_xla, *args)

    def _in_jaxmps(self, *args: Any) -> Any:
        axis, backend = self.channel_axis, self.backend
        image = dict(channel_axis=axis, activation=self.activation, backend=backend)
        match self.operation:
            case "batch norm":
                return jaxmps.batch_norm(*args, **image)[0]
            case "frozen batch norm":
                return jaxmps.batch_norm_inference(*args, **image)
            case "instance norm":
                return jaxmps.instance_norm(*args, **image)
            case "group norm":
                return jaxmps.group_norm(*args, num_groups=self.groups, **image)
            case "layer norm":
                return jaxmps.layer_norm(*args, backend=backend)
            case "RMS norm":
                return jaxmps.rms_norm(*args, backend=backend)
            case "sum, then RMS norm":
                x, gamma, branch = args
                return jaxmps.add_rms_norm(x, branch, gamma, backend=backend)
            case "depthwise":
                return jaxmps.depthwise_conv(*args, strides=self.stride, backend=backend)
            case "cross entropy" | "soft cross entropy":
                kind = "softmax_cross_entropy"
                return jaxmps.loss(*args, kind=kind, channel_axis=axis, backend=backend)
            case kind if kind in OTHER_LOSSES:
                return jaxmps.loss(*args, kind=kind, backend=backend)
        return getattr(jaxmps, self.operation)(*args, backend=backend)

    def _in_xla(self, x: jax.Array, *args: Any) -> Any:
        axis, shape = self.channel_axis, x.shape
        match self.operation:
            case "batch norm" | "frozen batch norm":
                is_frozen = self.operation != "batch norm"
                layer: Any = nn.BatchNorm(use_running_average=is_frozen, axis=axis, dtype=x.dtype)
            case "instance norm":
                layer = nn.InstanceNorm(feature_axes=axis, epsilon=1e-5, dtype=x.dtype)
            case "group norm" if axis == 1:
                # flax's own layer takes only channels last.
                x = x.reshape(len(x), self.groups, shape[1] // self.groups, -1)
                args = tuple(parameter.reshape(x.shape[1:3]) for parameter in args)
                layer = nn.LayerNorm(1e-5, x.dtype, reduction_axes=(2, 3), feature_axes=(1, 2))
            case "group norm":
                layer = nn.GroupNorm(self.groups, epsilon=1e-5, dtype=x.dtype)
            case "layer norm":
                layer = nn.LayerNorm(epsilon=1e-5, dtype=x.dtype)
            case "RMS norm":
                layer = nn.RMSNorm(epsilon=1e-5, dtype=x.dtype)
            case "sum, then RMS norm":
                total, norm = x + args[1], dataclasses.replace(self, operation="RMS norm")
                return norm.with_xla(total, args[0]), total
            case "depthwise":
                options = dict(use_bias=False, feature_group_count=shape[-1])
                conv = nn.Conv(shape[-1], args[0].shape[:-2], self.stride, **options)
                return conv.apply({"params": {"kernel": args[0]}}, x)
            case "cross entropy":
                loss = optax.softmax_cross_entropy_with_integer_labels
                return loss(x.astype(self.wide_dtype), *args, axis=axis).mean()
            case "soft cross entropy":
                logits, labels = x.astype(self.wide_dtype), args[0].astype(self.wide_dtype)
                return optax.softmax_cross_entropy(logits, labels, axis=axis).mean()
            case kind if kind in OTHER_LOSSES:
                return _PLAIN_LOSSES[kind](
                    x.astype(self.wide_dtype), args[0].astype(self.wide_dtype)
                ).mean()
            case name:
                return getattr(jnp, name)(x, *args)
        variables = {
            "params": dict(zip(("scale", "bias"), args, strict=False)),
            "batch_stats": dict(zip(("mean", "var"), args[2:], strict=False)),
        }
        y = layer.apply(variables, x, mutable=["batch_stats"])[0].reshape(shape)
        return getattr(jax.nn, self.activation)(y) if self.activation else y


def forward_and_backward(function: Callable[..., jax.Array]) -> jax.stages.Wrapped:
    @jax.jit
    def both(varied: Any, fixed: Any, cotangent: jax.Array) -> Any:
        y, pullback = jax.vjp(lambda *args: function(*args, *fixed), *varied)
        # The barrier stands for the rest of a network, and keeps XLA from fusing the two passes.
        # The residuals stay outside it, so that XLA is free to recompute them.
        y, cotangent = jax.lax.optimization_barrier((y, cotangent))
        return y, pullback(cotangent)

    return both
