"""The public arithmetic."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..._backends.choice import Request
from ..._checks import FLOAT_TYPES, Checker, with_rank_of
from ..._jax.derivatives import apply
from .operation import Arithmetic
from .spec import ArithmeticInputs, ArithmeticSpec


@functools.partial(jax.jit, static_argnums=(0, 1))
def _arithmetic(spec: ArithmeticSpec, backend: Request, inputs: ArithmeticInputs) -> jax.Array:
    return apply(Arithmetic(spec), inputs, backend)


def _prepare(
    check: Checker, primary: ArrayLike, secondary: ArrayLike
) -> tuple[np.dtype, ArithmeticInputs]:
    """The result's dtype, and the operands with its rank."""
    named = {"primary": primary, "secondary": secondary}
    arrays = [check.data(name, value) for name, value in named.items()]
    try:
        full = jnp.broadcast_shapes(*(x.shape for x in arrays))
    except ValueError:
        raise check.value_error(
            "primary and secondary must broadcast together, each axis being equal or 1; got shapes "
            f"{arrays[0].shape} and {arrays[1].shape}"
        ) from None
    dtype = np.dtype(jnp.result_type(*arrays))
    dtype = dtype if dtype in FLOAT_TYPES else np.dtype("float32")
    real = np.dtype("float64" if dtype == "float64" else "float32")
    fits = [x.dtype in FLOAT_TYPES and x.dtype.itemsize <= real.itemsize for x in arrays]
    floats = [jnp.asarray(x, None if fit else real) for x, fit in zip(arrays, fits, strict=True)]
    return dtype, ArithmeticInputs(*(with_rank_of(x.astype(x.dtype), full) for x in floats))


def _call(
    name: str,
    primary: ArrayLike,
    secondary: ArrayLike,
    scales: tuple[float, float],
    bias: float,
    limits: tuple[float | None, float | None],
    backend: str | None,
) -> jax.Array:
    check = Checker(name)
    dtype, inputs = _prepare(check, primary, secondary)
    low, high = check.limit("minimum", limits[0]), check.limit("maximum", limits[1])
    if low is not None and high is not None and low > high:
        raise check.value_error(f"minimum must not exceed maximum; got {low} and {high}")
    spec = ArithmeticSpec(
        name,
        dtype,
        check.number("primary_scale", scales[0]),
        check.number("secondary_scale", scales[1]),
        check.number("bias", bias),
        low,
        high,
    )
    return _arithmetic(spec, check.backend(backend), inputs)


def add(
    primary: ArrayLike,
    secondary: ArrayLike,
    *,
    primary_scale: float = 1.0,
    secondary_scale: float = 1.0,
    bias: float = 0.0,
    minimum: float | None = None,
    maximum: float | None = None,
    backend: str | None = None,
) -> jax.Array:
    """`clamp((primary_scale * primary) + (secondary_scale * secondary) + bias)`.

    The operands broadcast as in NumPy, and the result's dtype follows `jax.numpy`. The gradient
    passes where the result is strictly between `minimum` and `maximum`.

    XLA fuses plain `jax.numpy` arithmetic with its neighbours and cannot fuse this call. For a
    skip connection, use a norm's `residual=`.
    """
    scales, limits = (primary_scale, secondary_scale), (minimum, maximum)
    return _call("add", primary, secondary, scales, bias, limits, backend)


def subtract(
    primary: ArrayLike,
    secondary: ArrayLike,
    *,
    primary_scale: float = 1.0,
    secondary_scale: float = 1.0,
    bias: float = 0.0,
    minimum: float | None = None,
    maximum: float | None = None,
    backend: str | None = None,
) -> jax.Array:
    """`clamp((primary_scale * primary) - (secondary_scale * secondary) + bias)`; see `add`."""
    scales, limits = (primary_scale, secondary_scale), (minimum, maximum)
    return _call("subtract", primary, secondary, scales, bias, limits, backend)


def multiply(
    primary: ArrayLike,
    secondary: ArrayLike,
    *,
    primary_scale: float = 1.0,
    secondary_scale: float = 1.0,
    bias: float = 0.0,
    minimum: float | None = None,
    maximum: float | None = None,
    backend: str | None = None,
) -> jax.Array:
    """`clamp((primary_scale * primary) * (secondary_scale * secondary) + bias)`; see `add`."""
    scales, limits = (primary_scale, secondary_scale), (minimum, maximum)
    return _call("multiply", primary, secondary, scales, bias, limits, backend)


def divide(
    primary: ArrayLike,
    secondary: ArrayLike,
    *,
    primary_scale: float = 1.0,
    secondary_scale: float = 1.0,
    bias: float = 0.0,
    minimum: float | None = None,
    maximum: float | None = None,
    backend: str | None = None,
) -> jax.Array:
    """`clamp((primary_scale * primary) / (secondary_scale * secondary) + bias)`; see `add`."""
    scales, limits = (primary_scale, secondary_scale), (minimum, maximum)
    return _call("divide", primary, secondary, scales, bias, limits, backend)
