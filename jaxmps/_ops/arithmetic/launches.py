"""Arithmetic as formulas of the elementwise kernel."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ..._jax.operation import Gradients
from ..._jax.target import Target
from ..elementwise import Formula, Operands, Result, evaluate
from .spec import ArithmeticInputs, ArithmeticSpec

_CONSTANTS = ("primary_scale", "secondary_scale", "bias", "minimum", "maximum")
_QUANTITIES = {"primary": "wrt_first", "secondary": "wrt_second"}
# The inputs on which the derivative by each input depends, if there is no clamp.
_DERIVATIVE_READS = {
    "multiply": {"primary": {"secondary"}, "secondary": {"primary"}},
    "divide": {"primary": {"secondary"}, "secondary": {"primary", "secondary"}},
}


def _formula(spec: ArithmeticSpec) -> Formula:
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
    return evaluate(target, spec.real, _formula(spec), full, operands, results, may_copy=False)["z"]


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
    return evaluate(target, spec.real, _formula(spec), full, operands, results, may_copy=False)
