"""Puts arithmetic into a canonical form, so that different spellings of a formula match.

A *term* is one operation and the accesses to its operands. `sum(x) / n`, `sum(x) * (1 / n)` and a
mean of means all give the term "mean". Products, quotients and powers become lists of factors.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax import lax

from .graph import PSUMS, JaxprNode, JaxprValue, Number, rounded
from .views import Access, Digit, Digits, chain, flat_index, row_major

ELEMENTWISE = {
    *("abs", "add", "convert_element_type", "div", "eq", "erf", "erfc", "exp", "ge", "gelu"),
    *("integer_pow", "is_finite", "log", "logistic", "max", "mul", "ne", "neg", "pow", "relu"),
    *("relu6", "rsqrt", "select_n", "sqrt", "square", "stop_gradient", "sub", "tanh"),
}
COMMUTATIVE = {"add", "max"}
SUMS = {"reduce_sum", *PSUMS}
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}
# A digit with this counter does not vary: its value is its `unit`.
_FIXED = -1

_counters = itertools.count(1)

Factor = tuple[Access, float]  # a base and its exponent


class Reduction(NamedTuple):
    counter: int
    count: int  # type: ignore[assignment]  # elements reduced on this device
    names: frozenset[Hashable] = frozenset()  # the vmap or mesh axes that it also spans


class Term(NamedTuple):
    op: str
    operands: Sequence[Access]
    reduction: Reduction | None = None


def holds(value: JaxprValue, number: Number) -> bool:
    """Whether the value is that constant, after rounding to the value's dtype."""
    return value.constant is not None and value.constant == rounded(number, value.dtype)


def axis_size(node: JaxprNode, name: Hashable) -> int:
    mesh: jax.sharding.AbstractMesh = node.inputs[0].type.sharding.mesh
    return mesh.shape[name] if name in mesh.manual_axes else lax.axis_size(name)


def _reduced(access: Access, so_far: Reduction) -> tuple[Access, Reduction] | None:
    """Returns the operand of a reduction, and `so_far` extended by its reduced axes."""
    node, kept = access.value.producer, access.axes
    if not node or kept is None or len(node.inputs) != 1 or node.params.get("axis_index_groups"):
        return None
    shape, given, names = node.inputs[0].shape, node.params["axes"], {*node.named_axes}
    places = sorted(int(axis) for axis in given if axis not in names)
    sizes, axes = [shape[place] for place in places], [*kept]
    for place, axis in zip(places, row_major(sizes, so_far.counter, so_far.count), strict=True):
        axes.insert(place, axis)
    if names & so_far.names or 0 in sizes:
        return None
    reduction = Reduction(so_far.counter, so_far.count * math.prod(sizes), so_far.names | names)
    return Access(node.inputs[0], flat_index(axes)), reduction


def _divided_sum(access: Access, so_far: Reduction) -> tuple[Access, Reduction] | None:
    """Like `_reduced`, for a sum that is divided by the number of its elements."""
    if not (node := access.value.made_by("div", "mul")):
        return None
    for total, scale in itertools.permutations(node.inputs):
        if scale.constant is None or (node.op == "div" and scale is node.inputs[0]):
            continue
        if (above := access.of_operand(total)) is None:
            continue
        summed = chain(above)[-1]
        if (sum_node := summed.value.made_by(*SUMS)) and (found := _reduced(summed, so_far)):
            sizes = (axis_size(sum_node, n) for n in found[1].names - so_far.names)
            count = found[1].count // so_far.count * math.prod(sizes)
            return found if holds(scale, count if node.op == "div" else 1 / count) else None
    return None


def _entry(access: Access) -> Access | None:
    """For a slice that takes one entry of one axis, returns its operand with that digit fixed."""
    node, axes = access.value.made_by("slice"), access.axes
    if node is None or axes is None or node.params["strides"]:
        return None
    whole, part = node.inputs[0].shape, access.value.shape
    places = [place for place, size in enumerate(whole) if size != part[place]]
    if len(places) != 1 or part[place := places[0]] != 1:
        return None
    fixed = (Digit(_FIXED, node.params["start_indices"][place], whole[place]),)
    return Access(node.inputs[0], flat_index([*axes[:place], fixed, *axes[place + 1 :]]))


def _unstacked(access: Access) -> Access | None:
    """For a `stack` that is read at a fixed entry, returns the operand stacked there."""
    node, axes = access.value.made_by("stack"), access.axes
    if node is None or axes is None:
        return None
    others = [*axes]
    picked: Digits = others.pop(node.params["axis"])
    if [digit.counter for digit in picked] != [_FIXED]:
        return None
    return Access(node.inputs[picked[0].unit], flat_index(others))


def _means(access: Access) -> Iterator[Term]:
    """Yields each way to read the value as a mean. A mean of means is also a single mean.

    flax stacks two means, averages the stack over devices and slices it, which this sees through.
    """
    reduction = Reduction(next(_counters), 1)
    access = _entry(access) or access
    while found := _divided_sum(chain(access)[-1], reduction):
        access, reduction = found
        access = _unstacked(chain(access)[-1]) or access
        if all(digit.counter != _FIXED for digit in access.digits):
            yield Term("mean", [access], reduction)


def _dot(access: Access, node: JaxprNode) -> Iterator[Term]:
    contracted, (batch, _) = node.params["dimension_numbers"]
    if batch or (axes := access.axes) is None or not node.inputs[0].size:
        return
    sizes = [node.inputs[0].shape[place] for place in contracted[0]]
    reduction, free, operands = Reduction(next(_counters), math.prod(sizes)), iter(axes), []
    for operand, places in zip(node.inputs, contracted, strict=True):
        summed = dict(zip(places, row_major(sizes, reduction.counter), strict=True))
        own = [summed[i] if i in summed else next(free) for i in range(len(operand.shape))]
        operands.append(Access(operand, flat_index(own)))
    yield Term("dot", operands, reduction)


def _elementwise_operands(access: Access, node: JaxprNode) -> list[Access] | None:
    operands = [*filter(None, map(access.of_operand, node.inputs))]
    return operands if len(operands) == len(node.inputs) else None


def terms(access: Access) -> Iterator[Term]:
    """Yields every term that a value can be read as, most specific first. It must not be a view."""
    if (node := access.value.producer) is None:
        return
    yield from _means(access)
    if node.op in ("reduce_sum", "reduce_or"):
        if found := _reduced(access, Reduction(next(_counters), 1)):
            yield Term(node.op, [found[0]], found[1])
    elif node.op == "dot_general":
        yield from _dot(access, node)
    elif node.op in ELEMENTWISE and (operands := _elementwise_operands(access, node)):
        yield Term(node.op, operands)


def factors(access: Access) -> list[Factor]:
    """Returns the factors of one product, quotient or power. Squares and cubes are expanded."""
    node = access.value.made_by("mul", "div", "pow", "integer_pow", *_POWERS)
    if node is None or not (operands := _elementwise_operands(access, node)):
        return []
    if node.op in ("mul", "div"):
        return [(operands[0], 1), (operands[1], 1 if node.op == "mul" else -1)]
    power = node.inputs[1].constant if node.op == "pow" else node.params.get("y")
    power = _POWERS.get(node.op, power)
    if power is None:
        return []
    return [(operands[0], 1)] * int(power) if power in (2, 3) else [(operands[0], power)]
