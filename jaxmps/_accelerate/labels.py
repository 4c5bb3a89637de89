"""Finds the class indices behind one-hot labels, and behind a gather from the logits."""

import operator
from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from .constants import evaluated
from .formula_rules import applied
from .formulas import ONE, Formula, Mark
from .graph import JaxprNode, JaxprValue
from .rows import CLASS, Given, RowOrder, class_axis, has_classes
from .terms import terms
from .views import Access, Axes, Chain, Digits, chain, flat_index, is_float, size_of

# Encoding, smoothing and masking labels takes fewer operations than this.
_MAX_DEPTH = 8
_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "select_n", "stop_gradient")
_COMPARISONS = ("eq", "ne", "gt")
_ONE_HOT = Formula.of(Mark.ONE_HOT)
_OF_INDICES = ("add", "lt", "ne", "select_n", "convert_element_type")


def identity_of(access: Access, depth: int = _MAX_DEPTH) -> Hashable:
    """Is equal for equal indices or masks, although each JAX call wraps or casts them afresh."""
    access = chain(access, exact=True)[-1]
    value = access.value
    if value.constant is not None:
        return value.constant
    for term in terms(access) if value.op == "reduce_or" else ():
        # Any of many copies of a flag is that flag.
        inner = chain(term.operands[0])[-1]
        if all(digit.counter == 0 for digit in inner.digits):
            return identity_of(inner, depth)
    if depth and not is_float(value) and (node := value.made_by(*_OF_INDICES)):
        operands = [*filter(None, map(access.of_operand, node.inputs))]
        if len(operands) == len(node.inputs):
            return node.op, value.dtype, *(identity_of(inner, depth - 1) for inner in operands)
    return access


def _counts_classes(access: Access) -> bool:
    """Whether each element is the number of its class."""
    access = chain(access)[-1]
    value, classes = access.value, size_of(d for d in access.digits if d.counter == CLASS)
    if not jnp.issubdtype(value.dtype, jnp.integer) or jnp.iinfo(value.dtype).max < classes - 1:
        return False
    if iota := value.made_by("iota"):
        return class_axis(access) == iota.params["dimension"]
    if (cast := value.made_by("convert_element_type")) and value.size > classes:
        return _counts_classes(Access(cast.inputs[0], access.digits))
    numbers = evaluated(value) if len(access.digits) == 1 and has_classes(access.digits) else None
    return numbers is not None and np.array_equal(numbers.ravel(), np.arange(classes))


def per_position(access: Access) -> Chain:
    """Returns the part of the access's chain that all classes share, which may be empty."""
    return tuple(step for step in chain(access, exact=True) if not has_classes(step.digits))


def _compared(op: str, one_hot: Formula, other: Formula) -> Formula | None:
    """Reads a test such as `one_hot == 1`."""
    if other.constant is None:
        return None
    off, on = (float(getattr(operator, op)(number, other.constant)) for number in (0, 1))
    return Formula.of(off) + one_hot.scaled(on - off)


def one_hot_formula(
    access: Access, rows: RowOrder, indices: list[Chain], depth: int = _MAX_DEPTH
) -> Formula | None:
    """Reads a value as one-hot labels that may be smoothed and masked, or as a part of those.

    It appends the class indices of each encoding that it meets to `indices`.
    """
    views = chain(access)
    access = views[-1]
    if access.value.constant is not None:
        return Formula.of(access.value.constant)
    if shared := next(filter(None, map(per_position, views)), None):
        factor = Given.of(shared, rows)
        return Formula.of(factor) if factor else None
    node = access.value.made_by("convert_element_type", *_COMPARISONS, *_ARITHMETIC)
    operands = [*filter(None, map(access.of_operand, node.inputs))] if node else []
    if not node or not depth or len(operands) < len(node.inputs):
        return None
    for counter, index in (operands, operands[::-1]) if node.op in ("eq", "ne") else ():
        if _counts_classes(counter) and (found := per_position(index)):
            indices.append(found)
            return _ONE_HOT if node.op == "eq" else ONE - _ONE_HOT
    parts = [*filter(None, (one_hot_formula(a, rows, indices, depth - 1) for a in operands))]
    if len(parts) < len(operands):
        return None
    if node.op in _COMPARISONS:
        return _compared(node.op, *parts) if parts[0] == _ONE_HOT else None
    # A flag is 0 or 1 in every type.
    is_of_flags = node.op == "convert_element_type" and node.inputs[0].dtype == bool
    return parts[0] if is_of_flags else applied(node, parts)


class Pick(NamedTuple):
    """A gather that takes one class at each position."""

    digits: Digits  # of its result
    indices: Access
    mode: lax.GatherScatterMode


def _columns(indices: JaxprValue) -> list[JaxprValue] | None:
    """Returns a gather's indices, with one array for each axis that they index."""
    if indices.shape[-1] == 1:
        return [indices]
    joined = indices.made_by("concatenate")
    if not joined or joined.params["dimension"] != len(indices.shape) - 1:
        return None
    return joined.inputs if len(joined.inputs) == indices.shape[-1] else None


def _counted_axis(column: JaxprValue, size: int) -> int | None:
    """Returns the axis along which the indices count up to `size`, as in `z[arange(n), y]`."""
    numbers, counters = evaluated(column), np.indices(column.shape, sparse=True)
    fits = (i for i, n in enumerate(column.shape[:-1]) if n == size and numbers is not None)
    return next((i for i in fits if np.all(numbers == counters[i])), None)


def pick_at(node: JaxprNode, table: Access) -> Pick | None:
    """`table` is the access to the gather's operand."""
    numbers, mode, fill = (node.params[n] for n in ("dimension_numbers", "mode", "fill_value"))
    axes, along, columns = table.axes, class_axis(table), _columns(node.inputs[1])
    if not axes or not columns or along not in numbers.start_index_map:
        return None
    if mode == lax.GatherScatterMode.FILL_OR_DROP and fill == fill:
        return None
    by_axis = dict(zip(numbers.start_index_map, columns, strict=True))
    batch = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    # The result has the axes of the indices, and an *offset* axis for each that the gather slices.
    of_indices: list[Digits] = [()] * (len(columns[0].shape) - 1)
    offsets = []
    for place, (axis, size) in enumerate(zip(axes, table.value.shape, strict=True)):
        is_indexed = place in by_axis or place in batch
        if node.params["slice_sizes"][place] != (1 if is_indexed else size):
            return None
        if place not in (*batch, *numbers.collapsed_slice_dims):
            offsets.append(() if is_indexed else axis)
        if is_indexed and place != along and (size > 1 or place in by_axis):
            counted = batch[place] if place in batch else _counted_axis(by_axis[place], size)
            if counted is None or of_indices[counted]:
                return None
            of_indices[counted] = axis
    of_result: Axes = (*of_indices,)
    for place, axis in zip(numbers.offset_dims, offsets, strict=True):
        of_result = (*of_result[:place], axis, *of_result[place:])
    if tuple(map(size_of, of_result)) != node.outputs[0].shape:
        return None
    return Pick(flat_index(of_result), Access(by_axis[along], flat_index(of_indices)), mode)
