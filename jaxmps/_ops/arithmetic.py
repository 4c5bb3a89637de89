"""The public arithmetic."""

import dataclasses
import functools
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._backends.choice import Request
from .._checks import FLOAT_TYPES, Checker, with_rank_of
from .._jax.broadcast import fill_short_last_axes
from .._jax.derivatives import apply
from .._jax.operation import Gradients, Operation
from .._jax.partition import Partition, Split
from .._jax.pointwise import unfoldable, with_derivatives, with_slopes
from .._jax.sharding import names_in, spec_of, without
from .._jax.target import Target
from .._plan.geometry import limits
from .._plan.geometry.setting import Setting
from .elementwise import Formula, Operands, Result, evaluate, suits_formula


class ArithmeticInputs(NamedTuple):
    primary: jax.Array
    secondary: jax.Array  # of the same rank


@dataclasses.dataclass(frozen=True)
class ArithmeticSpec:
    name: str
    dtype: np.dtype  # of the result
    primary_scale: float
    secondary_scale: float
    bias: float
    minimum: float | None
    maximum: float | None

    @property
    def real(self) -> np.dtype:
        return np.dtype("float64" if self.dtype == "float64" else "float32")

    @property
    def slopes(self) -> tuple[float, ...]:
        """The derivatives by the two operands if those are constants, and otherwise empty."""
        if self.name not in ("add", "subtract") or (self.minimum, self.maximum) != (None, None):
            return ()
        return self.primary_scale, self.secondary_scale * (-1 if self.name == "subtract" else 1)


# A value, and its derivatives by the two operands.
_Term = tuple[jax.Array, ArrayLike, ArrayLike]


def _division(a: jax.Array, b: jax.Array, is_broadcast: bool) -> _Term:
    # XLA would multiply by the reciprocal of a broadcast, which can be subnormal.
    divisor = unfoldable(b, beside=a) if is_broadcast else b
    # Dividing twice, since b * b can overflow where the derivative does not. Negating first keeps
    # XLA from reading the stored quotient as well as a.
    return a / divisor, 1 / b, unfoldable(-a / divisor) / divisor


_OPERATORS: dict[str, Callable[[jax.Array, jax.Array], _Term]] = {
    "add": lambda a, b: (a + b, 1.0, 1.0),
    "subtract": lambda a, b: (a - b, 1.0, -1.0),
    "multiply": lambda a, b: (a * b, b, a),
}


def _scaled(x: jax.Array, scale: float, is_hidden: bool) -> jax.Array:
    if scale != 1:
        return unfoldable(scale * unfoldable(x))
    return x if is_hidden else unfoldable(x)


def _formula(
    spec: ArithmeticSpec, are_hidden: tuple[bool, bool], a: jax.Array, b: jax.Array
) -> _Term:
    a = _scaled(a, spec.primary_scale, are_hidden[0])
    b = _scaled(b, spec.secondary_scale, are_hidden[1])
    if spec.name == "divide":
        z, by_a, by_b = _division(a, b, is_broadcast=are_hidden[1])
    else:
        z, by_a, by_b = _OPERATORS[spec.name](a, b)
    z = unfoldable(z) + spec.bias if spec.bias else z
    term = z, by_a * spec.primary_scale, by_b * spec.secondary_scale
    for limit, reaches in (spec.minimum, jnp.less_equal), (spec.maximum, jnp.greater_equal):
        if limit is not None:
            flat = reaches(z, limit)
            value, by_a, by_b = term
            term = jnp.where(flat, limit, value), jnp.where(flat, 0, by_a), jnp.where(flat, 0, by_b)
    return term


def arithmetic(spec: ArithmeticSpec, inputs: ArithmeticInputs) -> jax.Array:
    a, b = (x.astype(spec.real) for x in inputs)
    full = jnp.broadcast_shapes(a.shape, b.shape)
    if spec.name == "subtract" and b.shape != full:
        # b's gradient is then negated after its sum, which a CPU does up to twice as fast.
        spec, b = dataclasses.replace(spec, name="add"), -b
    # A broadcast hides an operand from XLA's algebra. Comparing one for a select would cost a
    # pass for the mask.
    are_hidden = a.shape != full, b.shape != full
    # Without a constant of ours, or a single number, that algebra has nothing to gather.
    is_bare = spec.primary_scale == spec.secondary_scale == 1 and spec.name != "divide"
    if is_bare and a.size != 1 and b.size != 1:
        are_hidden = True, True
    formula = functools.partial(_formula, spec, are_hidden)
    a, b = (fill_short_last_axes(x, full) for x in (a, b))
    if spec.slopes and all(spec.slopes):
        return with_slopes(lambda a, b: formula(a, b)[0], spec.slopes, a, b).astype(spec.dtype)
    return with_derivatives(formula, a, b).astype(spec.dtype)


_CONSTANTS = ("primary_scale", "secondary_scale", "bias", "minimum", "maximum")
_QUANTITIES = {"primary": "wrt_first", "secondary": "wrt_second"}
# The inputs on which the derivative by each input depends, if there is no clamp.
_DERIVATIVE_READS = {
    "multiply": {"primary": {"secondary"}, "secondary": {"primary"}},
    "divide": {"primary": {"secondary"}, "secondary": {"primary", "secondary"}},
}


def _kernel_formula(spec: ArithmeticSpec) -> Formula:
    constants = {name: getattr(spec, name) for name in _CONSTANTS}
    return Formula(spec.name, {k: v for k, v in constants.items() if v is not None})


def inputs_read(spec: ArithmeticSpec, by: str) -> set[str]:
    """The inputs that the derivative by the named one needs."""
    if spec.minimum is not None or spec.maximum is not None:
        return set(ArithmeticInputs._fields)
    return _DERIVATIVE_READS.get(spec.name, {}).get(by, set())


def value(target: Target, spec: ArithmeticSpec, inputs: ArithmeticInputs) -> jax.Array:
    full = jnp.broadcast_shapes(*(x.shape for x in inputs))
    results = {"z": Result("value", full, spec.dtype)}
    operands = Operands(*inputs)
    return evaluate(
        target, spec.real, _kernel_formula(spec), full, operands, results, may_copy=False
    )["z"]


def gradients(
    target: Target,
    spec: ArithmeticSpec,
    inputs: ArithmeticInputs,
    cotangent: jax.Array,
    wanted: Sequence[str],
) -> Gradients:
    arrays = inputs._asdict()
    read = {name for by in wanted for name in inputs_read(spec, by)}
    first, second = (x if name in read else None for name, x in arrays.items())
    operands = Operands(first, second, cotangent=cotangent)
    results = {by: Result(_QUANTITIES[by], arrays[by].shape, arrays[by].dtype) for by in wanted}
    full = cotangent.shape
    return evaluate(
        target, spec.real, _kernel_formula(spec), full, operands, results, may_copy=False
    )


@dataclasses.dataclass(frozen=True)
class ArithmeticOperation(Operation[ArithmeticInputs, jax.Array, None]):
    FAMILY = "arithmetic"
    FLOPS = (1, 2)

    spec: ArithmeticSpec

    @property
    def title(self) -> str:
        return f"jaxmps.{self.spec.name}"

    def is_linear_in(self, names: Set[str]) -> bool:
        return all(names.isdisjoint(inputs_read(self.spec, name)) for name in names)

    def absorbing(self, item: ArithmeticInputs, unmapped: Set[str]) -> Self | None:
        is_small = limits.is_small_item(jnp.broadcast_shapes(*(x.shape for x in item)))
        return self if is_small and item.primary.ndim == item.secondary.ndim else None

    def suits_kernels(self, setting: Setting, inputs: ArithmeticInputs) -> bool:
        is_trivial = bool(self.spec.slopes) or self.spec.dtype.itemsize == 2
        if is_trivial and limits.has_cheap_broadcast(setting, [x.shape for x in inputs]):
            return False
        return suits_formula(setting, inputs, is_cheap=True)

    def partition(self, inputs: ArithmeticInputs) -> Partition:
        first, second = map(spec_of, inputs)
        pairs = zip(first, without(second, names_in(first)), strict=True)
        split = Split(*(primary or secondary for primary, secondary in pairs))
        return Partition(split, split, split)

    def reference(self, inputs: ArithmeticInputs) -> tuple[jax.Array, None]:
        return arithmetic(self.spec, inputs), None

    def forward(
        self, target: Target, inputs: ArithmeticInputs, save: bool
    ) -> tuple[jax.Array, None]:
        return value(target, self.spec, inputs), None

    def backward(
        self,
        target: Target,
        inputs: ArithmeticInputs,
        saved: None,
        cotangents: jax.Array,
        wanted: Set[str],
    ) -> Gradients:
        spec = self.spec
        # Where the derivative is 1 everywhere, the cotangent is already the gradient.
        found = {
            name: cotangents
            for name, x, slope in zip(inputs._fields, inputs, spec.slopes, strict=False)
            if slope == 1 and (x.shape, x.dtype) == (cotangents.shape, cotangents.dtype)
        }
        if rest := [name for name in inputs._fields if name in wanted and name not in found]:
            found |= gradients(target, spec, inputs, cotangents, rest)
        return found


@functools.partial(jax.jit, static_argnums=(0, 1))
def _arithmetic(spec: ArithmeticSpec, backend: Request, inputs: ArithmeticInputs) -> jax.Array:
    return apply(ArithmeticOperation(spec), inputs, backend)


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
