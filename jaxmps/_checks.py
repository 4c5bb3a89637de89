"""Argument checks. Each error names the function, the argument, what came and what would work."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Hashable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ._backends.choice import Request, requested_backend
from ._plan.geometry.walk import MAX_BLOCKS, axis_blocks


def _is_jax_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) or hasattr(leaf, "__jax_array__")


def as_array(value: object) -> np.ndarray | jax.Array:
    """Converts host data to a NumPy array of the same precision, and all else to a JAX array.

    The NumPy array is a copy, since JAX may read it after the caller has reused the original.
    """
    is_scalar = type(value) in (bool, float, complex) or (type(value) is int and abs(value) < 2**31)
    if is_scalar or _is_jax_array(value):
        return jnp.asarray(value)
    if any(map(_is_jax_array, jax.tree.leaves(value))):
        value = jax.tree.map(as_array, value)
        if any(map(would_wrap, jax.tree.leaves(value))):
            raise TypeError("it mixes JAX arrays with integers beyond 32 bits")
        return jnp.asarray(value)
    if interface := getattr(value, "__cuda_array_interface__", None):
        if interface["typestr"][1:] not in ("i8", "u8"):
            return jnp.asarray(value)
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            value = jnp.asarray(value)
    array = np.asanyarray(value)
    if np.ma.isMaskedArray(array):
        raise TypeError("its mask would be lost; pass that as a mask or as weights")
    if array.dtype.kind in "OSU":
        raise TypeError("it holds something other than numbers of at most 64 bits")
    return np.array(array, array.dtype.newbyteorder("=") if not array.dtype.isnative else None)


def would_wrap(array: np.ndarray | jax.Array) -> bool:
    """Whether these are 64-bit integers that JAX, without jax_enable_x64, would change."""
    if isinstance(array, jax.Array):
        return False
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype or array.dtype.kind not in "iu":
        return False
    return bool((array.astype(dtype) != array).any())


FLOAT_TYPES = tuple(map(np.dtype, (jnp.float32, jnp.float16, jnp.bfloat16, jnp.float64)))
_FLOAT_NAMES = "float32, float16, bfloat16 or float64"


def compute_dtype(*given: jax.Array | np.dtype | None) -> np.dtype:
    """The type of the arithmetic: float32, unless one of the arrays or dtypes is float64.

    A Python scalar counts only if there is no other float.
    """
    floats = [
        x for x in given if x is not None and jnp.issubdtype(getattr(x, "dtype", x), jnp.floating)
    ]
    strong = [x for x in floats if not getattr(x, "weak_type", False)]
    is_double = any(getattr(x, "dtype", x) == "float64" for x in strong or floats)
    return np.dtype("float64" if is_double else "float32")


def with_rank_of(operand: jax.Array, full: Sequence[int]) -> jax.Array:
    """Adds leading axes of size 1. A broadcast that the kernels cannot index is materialised."""
    if len(axis_blocks(operand.shape, full)) > MAX_BLOCKS:
        return jnp.broadcast_to(operand, full)
    missing = len(full) - operand.ndim
    return jnp.expand_dims(operand, range(missing)) if missing else operand


class UnboundAxisError(ValueError, NameError):
    """A ValueError like our other errors, and a NameError like those of JAX, flax and equinox."""


@dataclasses.dataclass(frozen=True)
class Checker:
    """Checks and converts the arguments of the public function of this name."""

    function: str

    def value_error(self, message: str) -> ValueError:
        return ValueError(f"jaxmps.{self.function}: {message}")

    def type_error(self, message: str) -> TypeError:
        return TypeError(f"jaxmps.{self.function}: {message}")

    def backend(self, backend: str | None) -> Request:
        return requested_backend(self.function, backend)

    def backend_name(self, backend: str | None) -> str | None:
        """The argument or JAXMPS_BACKEND, to pass on to a public function."""
        request = self.backend(backend)
        return None if request is None else request.name

    def data(self, name: str, value: object) -> np.ndarray | jax.Array:
        """Accepts bools, integers and the four float types. Integers from the host keep 64 bits."""
        expected = f"{name} must be an array of {_FLOAT_NAMES}, or of integers"
        if value is None:
            raise self.type_error(f"{expected}; got None")
        try:
            array = as_array(value)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise self.type_error(f"{expected}; got {type(value).__name__} ({error})") from None
        is_integral = jnp.issubdtype(array.dtype, jnp.integer) or array.dtype == jnp.bool_
        if not is_integral and array.dtype not in FLOAT_TYPES:
            raise self.type_error(f"{expected}; got {array.dtype}")
        return array

    def array(self, name: str, value: object) -> jax.Array:
        """Integers that JAX would wrap to 32 bits become float32."""
        array = self.data(name, value)
        return jnp.asarray(array.astype(np.float32) if would_wrap(array) else array)

    def floating(self, name: str, value: object) -> jax.Array:
        """Integer data becomes float32."""
        array = self.array(name, value)
        return array if array.dtype in FLOAT_TYPES else array.astype(jnp.float32)

    def boolean(self, name: str, value: object) -> jax.Array:
        array = self.array(name, value)
        if array.dtype != jnp.bool_:
            raise self.type_error(
                f"{name} must be boolean, such as `{name} != 0`; got {array.dtype}"
            )
        return array

    def dtype(self, name: str, value: DTypeLike) -> np.dtype:
        try:
            dtype = np.dtype(value)
        except TypeError:
            dtype = None
        if dtype is None or dtype not in FLOAT_TYPES:
            got = repr(value) if dtype is None else dtype
            raise self.type_error(f"{name} must be {_FLOAT_NAMES}; got {got}")
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise self.type_error(f"{name} is float64, which needs jax_enable_x64 to be set")
        return dtype

    def _static(self, name: str, value: object, kind: type, noun: str) -> float:
        if isinstance(value, jax.core.Tracer):
            raise self.type_error(
                f"{name} must be a static Python {noun}, but it is traced. Close over it, or mark "
                "it static with jax.jit's static_argnames."
            )
        if isinstance(value, np.ndarray | np.generic | jax.Array) and value.ndim == 0:
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, kind):
            raise self.type_error(f"{name} must be a Python {noun}; got {value!r}")
        return cast(float, value)

    def _float(self, name: str, value: object) -> float:
        try:
            return float(self._static(name, value, numbers.Real, "number"))
        except OverflowError:
            raise self.value_error(f"{name} is too large for a float") from None

    def number(
        self, name: str, value: object, low: float = -math.inf, high: float = math.inf
    ) -> float:
        number = self._float(name, value)
        if not (math.isfinite(number) and low <= number <= high):
            bounds = f" from {low:g} to {high:g}" if math.isfinite(high) else f", {low:g} or more"
            raise self.value_error(
                f"{name} must be a finite number{bounds if math.isfinite(low) else ''}; got {value}"
            )
        return number

    def limit(self, name: str, value: object) -> float | None:
        """A number that may also be infinite, or None."""
        if value is None:
            return None
        number = self._float(name, value)
        if math.isnan(number):
            raise self.value_error(f"{name} must be a number, or None for no limit; got nan")
        return number

    def integer(self, name: str, value: object) -> int:
        return int(self._static(name, value, numbers.Integral, "integer"))

    def choice(self, name: str, value: object, choices: Collection[str]) -> str:
        if not isinstance(value, str) or value not in choices:
            raise self.value_error(
                f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}"
            )
        return value

    def axis(self, name: str, value: object, shape: Sequence[int]) -> int:
        axis, rank = self.integer(name, value), len(shape)
        if not -rank <= axis < rank:
            raise self.value_error(
                f"{name} must be from {-rank} to {rank - 1} for shape {tuple(shape)}; got {axis}"
            )
        return axis % rank

    def named_axes(self, axis_name: object, advice: str) -> tuple[Hashable, ...]:
        """One name or several, which must be bound. `advice` says what to do if they are not."""
        if axis_name is None:
            return ()
        names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
        try:
            jax.lax.axis_size(names)
        except NameError:
            raise UnboundAxisError(
                f"jaxmps.{self.function}: axis_name must be bound by an enclosing shard_map or "
                f"vmap; got {axis_name!r}. {advice}"
            ) from None
        return names

    def same_shape(self, name: str, array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if array.shape != shape:
            raise self.value_error(f"{name} must have x's shape, {shape}; got shape {array.shape}")
        return array

    def broadcasts(self, name: str, array: jax.Array, shape: Sequence[int], to: str) -> jax.Array:
        """The array with the rank of `shape`, to which it must broadcast."""
        pairs = zip(reversed(array.shape), reversed(shape), strict=False)
        if array.ndim > len(shape) or any(own not in (1, size) for own, size in pairs):
            raise self.value_error(
                f"{name} must broadcast to {to}, {tuple(shape)}; got shape {array.shape}"
            )
        return with_rank_of(array, shape)
