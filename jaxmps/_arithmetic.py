"""Binary arithmetic with scales, a bias and a clamp, as in MPSCNNArithmetic."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from ._checks import FLOAT_TYPES, Checker
from ._elementwise import Operands, Request, evaluate
from ._geometry.broadcast import with_rank_of
from ._operation import Operation, apply
from ._runtime.target import Target
from ._sharding import call_with_auto_axes, spec_of


@jax.custom_jvp
def _quotient(a: jax.Array, b: jax.Array) -> jax.Array:
    return a / b


@functools.partial(_quotient.defjvp, symbolic_zeros=True)
def _quotient_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # JAX's own rule squares b, which overflows where the slope does not. So does XLA, if it sees
    # two divisions by b.
    (a, b), (da, db) = primals, tangents
    ratio = _quotient(a, b)
    terms = [] if isinstance(da, SymbolicZero) else [da / b]
    terms += [] if isinstance(db, SymbolicZero) else [-ratio * _quotient(jnp.ones_like(b), b) * db]
    return ratio, functools.reduce(operator.add, terms)


_OPERATORS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _quotient,
}

# For the primary's slope and the secondary's: which operands it depends on, apart from a clamp.
_SLOPES_READ = {
    "add": ((), ()),
    "subtract": ((), ()),
    "multiply": ((1,), (0,)),
    "divide": ((1,), (0, 1)),
}


@dataclasses.dataclass(frozen=True)
class Arithmetic(Operation):
    """(primary, secondary), of one rank -> z."""

    FAMILY = "arithmetic"

    name: str
    dtype: np.dtype
    primary_scale: float
    secondary_scale: float
    bias: float
    minimum: float | None
    maximum: float | None

    @property
    def real(self) -> np.dtype:
        return np.dtype("float64" if self.dtype == "float64" else "float32")

    def reference(self, inputs: Any) -> tuple[jax.Array, None]:
        a, b = jnp.broadcast_arrays(*(x.astype(self.real) for x in inputs))
        z = _OPERATORS[self.name](self.primary_scale * a, self.secondary_scale * b) + self.bias
        if self.minimum is not None:
            z = jnp.where(z <= self.minimum, self.minimum, z)
        if self.maximum is not None:
            z = jnp.where(z >= self.maximum, self.maximum, z)
        return z.astype(self.dtype), None

    def _evaluate(self, target: Target, full: Any, operands: Operands, requests: Any) -> Any:
        names = ("primary_scale", "secondary_scale", "bias", "minimum", "maximum")
        constants = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return evaluate(target, self.real, self.name, constants, full, operands, requests)

    def forward(self, target: Target, inputs: Any, save: bool) -> tuple[jax.Array, None]:
        full = jnp.broadcast_shapes(*(x.shape for x in inputs))
        request = Request("value", full, self.dtype)
        return self._evaluate(target, full, Operands(*inputs), [request])[0], None

    def backward(
        self, target: Target, inputs: Any, saved: Any, cotangents: Any, wanted: Any
    ) -> Any:
        clamped = self.minimum is not None or self.maximum is not None
        sign = -1 if self.name == "subtract" else 1
        gradients: list[Any] = [None, None]
        requests = {}
        for side, scale in enumerate((self.primary_scale, sign * self.secondary_scale)):
            x = inputs[side]
            is_identity = not (clamped or _SLOPES_READ[self.name][side]) and scale == 1
            if is_identity and (x.shape, x.dtype) == (cotangents.shape, cotangents.dtype):
                gradients[side] = cotangents
            elif wanted[side]:
                requests[side] = Request(("by_first", "by_second")[side], x.shape, x.dtype)
        if requests:
            read = {0, 1} if clamped else {i for s in requests for i in _SLOPES_READ[self.name][s]}
            first, second = (x if side in read else None for side, x in enumerate(inputs))
            operands = Operands(first, second, cotangent=cotangents)
            found = self._evaluate(target, cotangents.shape, operands, list(requests.values()))
            for side, gradient in zip(requests, found, strict=True):
                gradients[side] = gradient
        return tuple(gradients)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _arithmetic(operation: Arithmetic, backend: str | None, inputs: Any) -> jax.Array:
    spec = PartitionSpec(*(a or b for a, b in zip(*map(spec_of, inputs), strict=True)))
    return call_with_auto_axes(functools.partial(apply, operation, backend=backend), inputs, spec)


def _prepare(check: Checker, primary: Any, secondary: Any) -> tuple[np.dtype, tuple[Any, ...]]:
    """The result's type, and the operands with its rank."""
    named = {"primary": primary, "secondary": secondary}
    arrays = [check.array(name, value) for name, value in named.items()]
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
    floats = [
        x
        if x.dtype in FLOAT_TYPES and x.dtype.itemsize <= real.itemsize
        else jnp.asarray(given, real)
        for x, given in zip(arrays, named.values(), strict=True)
    ]
    return dtype, tuple(with_rank_of(x.astype(x.dtype), full) for x in floats)


class _BinaryFunction(Protocol):
    def __call__(
        self,
        primary: ArrayLike,
        secondary: ArrayLike,
        *,
        primary_scale: float = ...,
        secondary_scale: float = ...,
        bias: float = ...,
        minimum: float | None = ...,
        maximum: float | None = ...,
        backend: str | None = ...,
    ) -> jax.Array: ...


def _public(name: str, symbol: str) -> _BinaryFunction:
    def function(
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
        check = Checker(name)
        dtype, inputs = _prepare(check, primary, secondary)
        low, high = check.limit("minimum", minimum), check.limit("maximum", maximum)
        if low is not None and high is not None and low > high:
            raise check.value_error(f"minimum must not exceed maximum; got {low} and {high}")
        operation = Arithmetic(
            name,
            dtype,
            check.number("primary_scale", primary_scale),
            check.number("secondary_scale", secondary_scale),
            check.number("bias", bias),
            low,
            high,
        )
        return _arithmetic(operation, check.backend(backend), inputs)

    function.__name__ = function.__qualname__ = name
    formula = f"clamp((primary_scale * primary) {symbol} (secondary_scale * secondary) + bias)"
    function.__doc__ = f"""`{formula}`.

    The operands broadcast as in NumPy, and the result's type follows `jax.numpy`. The gradient
    passes where the result is strictly between `minimum` and `maximum`.

    XLA fuses plain `jax.numpy` arithmetic with its neighbours and cannot fuse this call. For a
    skip connection, use a norm's `residual=`.
    """
    return function


add = _public("add", "+")
subtract = _public("subtract", "-")
multiply = _public("multiply", "*")
divide = _public("divide", "/")
