"""What each elementwise operation does to a `Formula`."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from .formulas import ONE, Formula, Mark, Quantity
from .graph import JaxprNode
from .views import is_float, source

_OF_NUMBERS: dict[str, Callable[..., float]] = {
    **dict(add=np.add, sub=np.subtract, mul=np.multiply, div=np.divide, max=np.maximum),
    **dict(neg=np.negative, abs=np.abs, exp=np.exp, log=np.log, is_finite=np.isfinite),
}
# These change no value, or only round it.
_IDENTITIES = ("convert_element_type", "name", "sharding_constraint")
OPERATIONS = {*_OF_NUMBERS, *_IDENTITIES, "select_n", "stop_gradient"}
OPERATIONS |= {"square", "integer_pow", "pow"}


def _selected(which: Formula, if_false: Formula, if_true: Formula) -> Formula | None:
    if which.constant is not None:
        return if_true if which.constant else if_false
    cases = if_true, if_false
    is_finite = all(math.isfinite(n) for case in cases for n in case.terms.values())
    if which.marks != {Mark.ONE_HOT} or not is_finite or any(c.is_exponential for c in cases):
        return None
    change = which.times(if_true - if_false)
    return change and if_false + change


def _of_exponentials(op: str, operands: Sequence[Formula]) -> Formula | None:
    exponents = [Formula(operand.terms) for operand in operands]
    if not all(operand.is_exponential for operand in operands):
        return None
    if op == "div":
        return (exponents[0] - exponents[1]).exponential()
    return dict(log=exponents[0], abs=operands[0]).get(op)


def applied(node: JaxprNode, operands: Sequence[Formula]) -> Formula | None:
    """Returns the formula of the node's result, or None if it has none."""
    op, first, last = node.op, operands[0], operands[-1]
    numbers = [operand.constant for operand in operands]
    if op in _IDENTITIES:
        is_kept = is_float(node.outputs[0]) and node.params.get("layout") is None
        return first if is_kept and Quantity.TOP not in first.quantities else None
    if op == "stop_gradient":
        return first.stopped()
    if op == "select_n":
        is_boolean = node.inputs[0].dtype == bool
        return _selected(*operands) if is_boolean else None
    if not all(map(is_float, node.inputs[:1])):
        return None
    if op in _OF_NUMBERS and None not in numbers:
        with np.errstate(all="ignore"):
            return Formula.of(float(_OF_NUMBERS[op](*numbers)))
    if any(operand.is_exponential for operand in operands):
        return _of_exponentials(op, operands)
    match op:
        case "add":
            return first + last
        case "sub":
            return first - last
        case "neg":
            return first.scaled(-1)
        case "mul":
            return first.times(last)
        case "div" if numbers[1]:
            return first.scaled(1 / numbers[1])
        case "square" | "integer_pow" | "pow" if (
            node.params.get("y", numbers[-1]) == 2 or op == "square"
        ):
            return first.times(first)
        case "exp":
            return first.exponential()
        case "max" if -math.inf in numbers:
            return last if numbers[0] == -math.inf else first
        # This is how a log-sum-exp guards its shift, which cancels whatever it is.
        case "is_finite" if source(node.inputs[0]).op in ("max", "reduce_max"):
            return None if first.marks or first.factors else ONE
    return None
