"""The activations of `activate` and the norms. See native/kernels/lib/activation.h."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from .._checks import Checker
from .._jax.pointwise import times, with_derivatives

Activation = str | tuple[str, float] | Callable[..., jax.Array] | None
"""An `activation` argument: None, a name, `("leaky_relu", slope)`, or a `jax.nn` function."""

PIECEWISE_LINEAR = ("relu", "relu6", "leaky_relu")
_NAMES = (*PIECEWISE_LINEAR, "silu", "gelu", "gelu_exact", "hard_swish")
_SYNONYMS = {"swish": "silu", "hard_silu": "hard_swish"}
_FUNCTIONS = ("identity", *PIECEWISE_LINEAR, "silu", "gelu", "hard_swish")
_DEFAULT_NEGATIVE_SLOPE = 0.01
_GELU_A = math.sqrt(8 / math.pi)
_GELU_B = 0.044715 * _GELU_A


def _named(function: object) -> object:
    """Converts a `jax.nn` function, or a partial one, to its name. Anything else is unchanged."""
    base, options = function, {}
    if isinstance(function, functools.partial) and not function.args:
        base, options = function.func, function.keywords
    name = next((name for name in _FUNCTIONS if getattr(jax.nn, name) is base), None)
    # jax-mps replaces jax.nn.gelu as it starts, which may be after flax has taken the original.
    is_from_jax = (getattr(base, "__module__", None) or "").startswith("jax.")
    if is_from_jax and getattr(base, "__name__", "") == "gelu":
        name = "gelu"
    if name == "gelu" and options.keys() == {"approximate"}:
        return name if options["approximate"] else "gelu_exact"
    if name == "leaky_relu" and options.keys() == {"negative_slope"}:
        return name, options["negative_slope"]
    if name is None or options:
        return function
    return None if name == "identity" else name


def parse_activation(check: Checker, activation: object) -> tuple[str, float]:
    """Returns the activation's name, and its negative slope, which is 0 unless it is leaky."""
    given = _named(activation)
    if given is None:
        return "identity", 0.0
    if isinstance(given, str) and (name := _SYNONYMS.get(given, given)) in _NAMES:
        return name, _DEFAULT_NEGATIVE_SLOPE if name == "leaky_relu" else 0.0
    if isinstance(given, tuple | list) and len(given) == 2:
        name, slope = given
        if isinstance(name, str) and name == "leaky_relu":
            return name, check.number("the slope of leaky_relu", slope)
    raise check.value_error(
        f"activation must be None, {', '.join(map(repr, _NAMES))}, ('leaky_relu', slope), or one "
        f"of those functions from jax.nn; got {activation!r}. Apply any other to the result."
    )


def plain_activation(check: Checker, activation: Activation) -> Activation:
    """The same activation as plain data, which can be hashed, compared and saved."""
    name, slope = parse_activation(check, activation)
    if activation is None or isinstance(activation, str):
        return activation
    return {"identity": None, "leaky_relu": (name, slope)}.get(name, name)


def _sigmoid(z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the sigmoid and its derivative."""
    s = lax.logistic(z)
    return s, s * (1 - s)


def has_unit_slope(name: str, z: jax.Array) -> jax.Array:
    """For the piecewise linear activations: whether the derivative at z is 1."""
    if name == "leaky_relu":
        return z >= 0
    return (z > 0) & (z < 6) if name == "relu6" else z > 0


def _value_and_derivative(
    name: str, negative_slope: float, z: jax.Array
) -> tuple[jax.Array, jax.Array]:
    if name == "silu":
        s, slope = _sigmoid(z)
        return z * s, s + z * slope
    if name == "gelu":
        # The tanh form, written as a sigmoid: 1 + tanh would round small results to 0.
        s, slope = _sigmoid(z * (_GELU_A + _GELU_B * z * z))
        return z * s, s + times(slope, z * (_GELU_A + 3 * _GELU_B * z * z))
    if name == "gelu_exact":
        below = lax.erfc(z * -math.sqrt(0.5)) / 2
        return z * below, below + times(jnp.exp(-z * z / 2) / math.sqrt(2 * math.pi), z)
    if name == "hard_swish":
        slope = jnp.where(z <= -3, 0, jnp.where(z >= 3, 1, z / 3 + 0.5))
        return z * (jnp.clip(z + 3, 0, 6) / 6), slope
    slope = jnp.where(has_unit_slope(name, z), 1, negative_slope).astype(z.dtype)
    return z * slope, slope


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _rectified(name: str, z: jax.Array) -> jax.Array:
    return jnp.clip(z, 0, 6 if name == "relu6" else None)


@_rectified.defjvp
def _rectified_jvp(
    name: str, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return _rectified(name, *primals), jnp.where(has_unit_slope(name, *primals), tangents[0], 0)


def activated(name: str, negative_slope: float, z: jax.Array) -> jax.Array:
    if name == "identity":
        return z
    if name in ("relu", "relu6"):
        return _rectified(name, z)
    return with_derivatives(functools.partial(_value_and_derivative, name, negative_slope), z)
