"""Binary arithmetic with scales, a bias and a clamp, as in MPSCNNArithmetic."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Set
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .. import _policy
from .._backends.choice import Request
from .._checks import FLOAT_TYPES, Checker, compute_dtype, with_rank_of
from .._jax.arrays import present
from .._jax.derivatives import apply
from .._jax.operation import Gradients, Operation, Target
from .._jax.partition import Partition, Split
from .._jax.pointwise import with_derivatives
from .._jax.primitive import broadcast_together
from .._jax.sharding import names_in, spec_of, without
from .._jax.workarounds import simplification_barrier
from .elementwise import ElementwiseFormula, Operands, Result, evaluate


class ArithmeticInputs(NamedTuple):
    primary: jax.Array
    secondary: jax.Array  # has the same rank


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
        return compute_dtype(self.dtype)

    @property
    def slopes(self) -> tuple[float, ...]:
        """The derivatives with respect to the operands, if they are constants. Otherwise empty."""
        if self.name not in ("add", "subtract") or (self.minimum, self.maximum) != (None, None):
            return ()
        return self.primary_scale, self.secondary_scale * (-1 if self.name == "subtract" else 1)


# A value, and its derivatives with respect to the two operands.
_Term = tuple[jax.Array, ArrayLike, ArrayLike]


def _division(a: jax.Array, b: jax.Array, is_broadcast: bool) -> _Term:
    # XLA would multiply by the reciprocal of a broadcast, which can be subnormal.
    divisor = simplification_barrier(b, beside=a) if is_broadcast else b
    # Divide twice, since b * b can overflow where the derivative does not. Negating a first keeps
    # XLA from reading the stored quotient as well as a.
    return a / divisor, 1 / b, simplification_barrier(-a / divisor) / divisor


_OPERATORS: dict[str, Callable[[jax.Array, jax.Array], _Term]] = {
    "add": lambda a, b: (a + b, 1.0, 1.0),
    "subtract": lambda a, b: (a - b, 1.0, -1.0),
    "multiply": lambda a, b: (a * b, b, a),
}


def _scaled(x: jax.Array, scale: float, is_safe: bool) -> jax.Array:
    """Barriers stop XLA from regrouping constants. A safe operand needs none unless scaled."""
    if scale != 1:
        return simplification_barrier(scale * simplification_barrier(x))
    return x if is_safe else simplification_barrier(x)


def _formula(
    spec: ArithmeticSpec, are_safe: tuple[bool, bool], a: jax.Array, b: jax.Array
) -> _Term:
    a = _scaled(a, spec.primary_scale, are_safe[0])
    b = _scaled(b, spec.secondary_scale, are_safe[1])
    if spec.name == "divide":
        z, wrt_a, wrt_b = _division(a, b, is_broadcast=are_safe[1])
    else:
        z, wrt_a, wrt_b = _OPERATORS[spec.name](a, b)
    z = simplification_barrier(z) + spec.bias if spec.bias else z
    value, wrt_a, wrt_b = z, wrt_a * spec.primary_scale, wrt_b * spec.secondary_scale
    for limit, reaches in (spec.minimum, jnp.less_equal), (spec.maximum, jnp.greater_equal):
        if limit is not None:
            is_clamped = reaches(z, limit)
            value = jnp.where(is_clamped, limit, value)
            wrt_a, wrt_b = jnp.where(is_clamped, 0, wrt_a), jnp.where(is_clamped, 0, wrt_b)
    return value, wrt_a, wrt_b


def _reference(spec: ArithmeticSpec, inputs: ArithmeticInputs) -> jax.Array:
    a, b = (x.astype(spec.real) for x in inputs)
    full = jnp.broadcast_shapes(a.shape, b.shape)
    # A broadcast already hides an operand from XLA's simplifier. A barrier there would compare
    # the operand, and the resulting mask would cost a pass over memory.
    are_safe = a.shape != full, b.shape != full
    # Without a scale or a scalar operand, the simplifier has no constants to regroup.
    is_bare = spec.primary_scale == spec.secondary_scale == 1 and spec.name != "divide"
    if is_bare and a.size != 1 and b.size != 1:
        are_safe = True, True
    formula = functools.partial(_formula, spec, are_safe)
    if spec.slopes and all(spec.slopes):
        # No derivative is 0, infinite or NaN, so JAX's own rules are safe.
        return formula(*broadcast_together(a, b))[0].astype(spec.dtype)
    return with_derivatives(formula, a, b).astype(spec.dtype)


_QUANTITIES = {"primary": "wrt_first", "secondary": "wrt_second"}
# The inputs that the derivative with respect to each input reads, if there is no clamp.
_DERIVATIVE_READS = {
    "multiply": {"primary": {"secondary"}, "secondary": {"primary"}},
    "divide": {"primary": {"secondary"}, "secondary": {"primary", "secondary"}},
}


def _derivative_reads(spec: ArithmeticSpec, name: str) -> set[str]:
    if spec.minimum is not None or spec.maximum is not None:
        return set(ArithmeticInputs._fields)
    return _DERIVATIVE_READS.get(spec.name, {}).get(name, set())


@dataclasses.dataclass(frozen=True)
class ArithmeticOperation(Operation[ArithmeticInputs, jax.Array, None]):
    FLOPS = (1, 2)

    spec: ArithmeticSpec

    @property
    def name(self) -> str:
        return self.spec.name

    def is_linear_in(self, names: Set[str]) -> bool:
        return all(names.isdisjoint(_derivative_reads(self.spec, name)) for name in names)

    def fold_vmap_axis(self, item: ArithmeticInputs, unmapped: Set[str]) -> Self | None:
        is_small = _policy.joins_items(jnp.broadcast_shapes(*(x.shape for x in item)))
        return self if is_small and item.primary.ndim == item.secondary.ndim else None

    def partition(self, inputs: ArithmeticInputs) -> Partition:
        first, second = map(spec_of, inputs)
        pairs = zip(first, without(second, names_in(first)), strict=True)
        split = Split(*(primary or secondary for primary, secondary in pairs))
        return Partition(split, split, split)

    def reference(self, inputs: ArithmeticInputs) -> tuple[jax.Array, None]:
        return _reference(self.spec, inputs), None

    def _run(
        self, target: Target, operands: Operands[jax.Array], results: Mapping[str, Result]
    ) -> dict[str, jax.Array]:
        spec, full = self.spec, jnp.broadcast_shapes(*(x.shape for x in jax.tree.leaves(operands)))
        names = ("primary_scale", "secondary_scale", "bias", "minimum", "maximum")
        formula = ElementwiseFormula(
            spec.name, present({name: getattr(spec, name) for name in names})
        )
        return evaluate(target, spec.real, formula, full, operands, results, may_copy=False)

    def forward(
        self, target: Target, inputs: ArithmeticInputs, save: bool
    ) -> tuple[jax.Array, None]:
        result = Result("value", jnp.broadcast_shapes(*(x.shape for x in inputs)), self.spec.dtype)
        return self._run(target, Operands(*inputs), {"z": result})["z"], None

    def backward(
        self,
        target: Target,
        inputs: ArithmeticInputs,
        saved: None,
        cotangents: jax.Array,
        wanted: Set[str],
    ) -> Gradients:
        arrays = inputs._asdict()
        # Where the derivative is 1 everywhere, the cotangent is already the gradient.
        found = {
            name: cotangents
            for (name, x), slope in zip(arrays.items(), self.spec.slopes, strict=False)
            if slope == 1 and (x.shape, x.dtype) == (cotangents.shape, cotangents.dtype)
        }
        results = {
            name: Result(_QUANTITIES[name], x.shape, x.dtype)
            for name, x in arrays.items()
            if name in wanted and name not in found
        }
        if not results:
            return found
        read = {other for name in results for other in _derivative_reads(self.spec, name)}
        first, second = (x if name in read else None for name, x in arrays.items())
        return found | self._run(target, Operands(first, second, cotangent=cotangents), results)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _arithmetic(spec: ArithmeticSpec, backend: Request, inputs: ArithmeticInputs) -> jax.Array:
    return apply(ArithmeticOperation(spec), inputs, backend)


def _prepare(
    check: Checker, primary: ArrayLike, secondary: ArrayLike
) -> tuple[np.dtype, ArithmeticInputs]:
    """Returns the result's dtype, and the operands as floats with the result's rank."""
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
    real = compute_dtype(dtype)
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
    is 0 unless the result is strictly between `minimum` and `maximum`.

    Unless a backend is named this usually runs as plain JAX, which XLA fuses with its neighbours.
    For a skip connection, use a norm's `residual=`.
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
