"""Checks the arguments that the norms share, and turns them into a spec and inputs."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ..._checks import Checker, real_type
from .spec import ACTIVATIONS, NormInputs, NormSpec

_DEFAULT_LEAK = 0.01


def parse_activation(check: Checker, activation: object) -> tuple[str, float]:
    """The activation's name, and its slope below zero if it is leaky."""
    if activation is None:
        return "identity", 0.0
    if isinstance(activation, str) and activation in ACTIVATIONS:
        return activation, _DEFAULT_LEAK if activation == "leaky_relu" else 0.0
    if isinstance(activation, tuple | list) and len(activation) == 2:
        name, slope = activation
        if isinstance(name, str) and name == "leaky_relu":
            return name, check.number("the slope of leaky_relu", slope)
    raise check.value_error(
        f"activation must be None, {', '.join(map(repr, ACTIVATIONS))} or ('leaky_relu', slope); "
        f"got {activation!r}"
    )


def count_type(check: Checker, elements: object) -> np.dtype:
    """The dtype that can count the elements of one statistic."""
    if not isinstance(elements, int) or elements < 2**31:
        return np.dtype("int32")
    if elements < 2**32:
        return np.dtype("uint32")
    raise check.value_error(
        f"one statistic can cover at most 2^32 - 1 elements; got {elements}. Split x."
    )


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
    """In `per_channel`, a gamma or beta of None becomes ones or zeros."""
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
        vector = vectors[name] = check.floating(name, value)
        if vector.ndim != 0 and vector.shape not in shapes:
            raise check.value_error(
                f"{name} must be a scalar or have shape {' or '.join(map(str, shapes))}, for x of "
                f"shape {x.shape} with channel_axis={channel_axis}; got shape {vector.shape}"
            )

    if residual is not None:
        residual = check.floating("residual", residual)
        if residual.shape != x.shape:
            raise check.value_error(
                f"residual must have x's shape, {x.shape}; got shape {residual.shape}"
            )
    if mask is not None:
        mask = check.array("mask", mask)
        if mask.dtype != jnp.bool_:
            raise check.type_error(f"mask must be boolean, such as `mask != 0`; got {mask.dtype}")
        mask = check.broadcasts("mask", mask, x.shape, "x's shape")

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
    name, leak = parse_activation(check, activation)
    spec = NormSpec(axis, real, dtype, check.number("epsilon", epsilon, low=0), name, leak)
    return spec, NormInputs(x=x.astype(x.dtype), residual=residual, mask=mask, **vectors)
