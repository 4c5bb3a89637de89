"""Checks the arguments that the norms share, and turns them into a spec and inputs."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ..._checks import Checker, compute_dtype
from ..._jax.arrays import required
from ..._jax.sharding import spec_of
from ..activation import PIECEWISE_LINEAR, Activation, parse_activation
from .moments import OVERFLOW_MARK, Moments, VarianceOptions

# A bit for each element, if any are saved: whether the activation's derivative there is 1.
ReluMask = jax.Array | None


class NormInputs(NamedTuple):
    """Most operations use only some."""

    x: jax.Array
    gamma: jax.Array | None = None
    beta: jax.Array | None = None
    residual: jax.Array | None = None
    mask: jax.Array | None = None  # of x's rank
    mean: jax.Array | None = None
    variance: jax.Array | None = None
    count: jax.Array | None = None  # type: ignore[assignment]
    # sqrt(variance + epsilon). If it is given, derivatives go through it and not the variance,
    # whose gradient is smaller by another such factor and can underflow.
    deviation: jax.Array | None = None
    shift: jax.Array | None = None  # see shifted.py

    @property
    def has_mask_per_example(self) -> bool:
        return self.mask is not None and self.mask.shape[0] != 1

    @property
    def per_example(self) -> list[str]:
        """The parameters and statistics that are (N, C)."""
        names = ("gamma", "beta", "mean", "variance", "shift")
        return [name for name in names if np.ndim(getattr(self, name)) == 2]

    @property
    def moments(self) -> Moments:
        return Moments(*map(required, (self.mean, self.variance, self.count)))

    def with_moments(self, moments: Moments) -> "NormInputs":
        return self._replace(**moments._asdict())

    def mapped_axes(self, *names: str) -> object:
        """`in_axes` for a vmap over axis 0 of the named inputs."""
        return NormInputs._make(0 if name in names else None for name in self._fields)


@dataclasses.dataclass(frozen=True)
class NormSpec:
    channel_axis: int  # not negative
    real: np.dtype  # of the arithmetic, the parameters and the statistics
    dtype: np.dtype  # of the result
    epsilon: float = 0.0
    activation: str = "identity"
    negative_slope: float = 0.0
    group_size: int = 1
    count_dtype: np.dtype = dataclasses.field(default=np.dtype("int32"))
    elements: int = 0  # in one statistic of a batch norm, over any named axes too
    # The ReLU mask's second axis joins all of x's but the first, so it cannot be sharded alike.
    allows_relu_mask: bool = True
    has_given_variance: bool = False  # from the caller, and not measured

    @property
    def variance_options(self) -> VarianceOptions:
        return VarianceOptions(
            self.epsilon, -math.inf if self.has_given_variance else OVERFLOW_MARK
        )

    def relu_mask_shape(self, shape: tuple[int, ...], has_residual: bool) -> tuple[int, int] | None:
        """The shape of the ReLU mask for an x of this shape. It saves reading the residual again.

        This must not depend on the backend: the two passes could be lowered for different ones.
        """
        if not (has_residual and self.allows_relu_mask) or self.activation not in PIECEWISE_LINEAR:
            return None
        inner = math.prod(shape[self.channel_axis + 1 :])
        run, rest = shape[self.channel_axis] if inner == 1 else inner, math.prod(shape[1:])
        if self.real != "float32" or not all(
            isinstance(n, int) and n % 8 == 0 for n in (run, rest)
        ):
            return None
        return shape[0], rest // 8


def count_type(check: Checker, elements: int) -> np.dtype:
    """The dtype that can count the elements of one statistic."""
    if not isinstance(elements, int) or elements < 2**31:
        return np.dtype("int32")
    if elements < 2**32:
        return np.dtype("uint32")
    raise check.value_error(
        f"one statistic can cover at most 2^32 - 1 elements; got {elements}. Split x."
    )


def _from_broadcasting_shape(
    array: jax.Array, shape: tuple[int, ...], axis: int
) -> jax.Array | None:
    """As (C,) or (N, C). None if it does not broadcast to x, or varies along another axis."""
    padded = (1,) * (len(shape) - array.ndim) + array.shape
    allowed = [(1, size) if i in (0, axis) else (1,) for i, size in enumerate(shape)]
    if array.ndim > len(shape) or any(
        n not in sizes for n, sizes in zip(padded, allowed, strict=True)
    ):
        return None
    if axis == 0 or padded[0] == 1:
        return jnp.broadcast_to(array.reshape(padded[axis]), shape[axis : axis + 1])
    return jnp.broadcast_to(array.reshape(padded[0], padded[axis]), (shape[0], shape[axis]))


class NormKeywords(NamedTuple):
    """The arguments that all the channel norms take, as the user gave them."""

    epsilon: float
    channel_axis: int
    activation: Activation = None
    residual: ArrayLike | None = None
    mask: ArrayLike | None = None
    dtype: DTypeLike | None = None
    backend: str | None = None


def parse(
    check: Checker,
    x: ArrayLike,
    per_channel: Mapping[str, ArrayLike | None],
    keywords: NormKeywords,
    per_image: bool = False,
) -> tuple[NormSpec, NormInputs]:
    """Each of `per_channel` ends as (C,) or (N, C); a gamma or beta of None as ones or zeros."""
    epsilon, channel_axis, activation, residual, mask, dtype, _ = keywords
    x = check.floating("x", x)
    if x.ndim < 2:
        raise check.value_error(f"x must have at least 2 axes; got shape {x.shape}")
    axis = check.axis("channel_axis", channel_axis, x.shape)
    if per_image and axis == 0:
        raise check.value_error(
            f"channel_axis must be another axis than 0, the batch; got {channel_axis}"
        )

    channels = x.shape[axis]
    shapes = [(channels,), (x.shape[0], channels)] if per_image else [(channels,)]
    vectors: dict[str, jax.Array] = {}
    for name, value in per_channel.items():
        if value is None and name in ("gamma", "beta"):
            continue
        vector = check.floating(name, value)
        if vector.ndim != 0 and vector.shape not in shapes:
            if (squeezed := _from_broadcasting_shape(vector, x.shape, axis)) is None:
                raise check.value_error(
                    f"{name} must be a scalar, have shape {' or '.join(map(str, shapes))}, or "
                    f"broadcast to x along its channels and batch alone, for x of shape {x.shape} "
                    f"with channel_axis={channel_axis}; got shape {vector.shape}"
                )
            vector = squeezed
        vectors[name] = vector

    if residual is not None:
        residual = check.floating("residual", residual)
        if residual.shape != x.shape:
            raise check.value_error(
                f"residual must have x's shape, {x.shape}; got shape {residual.shape}"
            )
    if mask is not None:
        mask = check.broadcasts("mask", check.boolean("mask", mask), x.shape, "x's shape")

    dtype = np.dtype(x.dtype) if dtype is None else check.dtype("dtype", dtype)
    real = compute_dtype(x.dtype, dtype, residual, *vectors.values())
    defaults = {"gamma": np.ones((), real), "beta": np.zeros((), real)}
    given: dict[str, jax.Array | np.ndarray] = {**defaults, **vectors}
    vectors = {
        name: jnp.broadcast_to(jnp.asarray(v, real), v.shape or (channels,))
        for name, v in given.items()
    }
    if residual is not None and residual.dtype.itemsize > real.itemsize:
        residual = residual.astype(real)
    name, negative_slope = parse_activation(check, activation)
    spec = NormSpec(
        axis, real, dtype, check.number("epsilon", epsilon, low=0), name, negative_slope
    )
    spec = dataclasses.replace(
        spec, allows_relu_mask=not any(spec_of(x)[1:]), has_given_variance="variance" in vectors
    )
    return spec, NormInputs(x=x.astype(x.dtype), residual=residual, mask=mask, **vectors)
