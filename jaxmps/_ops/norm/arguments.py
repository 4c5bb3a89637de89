"""Checks the arguments that the norms share, and turns them into a spec and inputs."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ..._checks import Checker, real_type
from ..._jax.sharding import spec_of
from ..activation import parse_activation
from .spec import NormInputs, NormSpec


def count_type(check: Checker, elements: object) -> np.dtype:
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


def parse(
    check: Checker,
    x: ArrayLike,
    per_channel: Mapping[str, object],
    *,
    epsilon: object,
    channel_axis: object,
    activation: object,
    residual: ArrayLike | None,
    mask: ArrayLike | None,
    dtype: DTypeLike | None,
    per_image: bool = False,
) -> tuple[NormSpec, NormInputs]:
    """Each of `per_channel` ends as (C,) or (N, C); a gamma or beta of None as ones or zeros."""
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
    is_double = (
        "float64" in (x.dtype, dtype) or real_type(x, residual, *vectors.values()) == "float64"
    )
    real = np.dtype("float64" if is_double else "float32")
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
