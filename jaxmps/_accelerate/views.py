"""Looks through *views*: operations that only move, copy or cast elements.

Reshapes, transposes, broadcasts, float casts and multiplications by 1 are all views.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

from .digits import Axes, Digits, flat_index, row_major, split_by_axis
from .graph import JaxprNode, JaxprValue

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_RESHAPES = ("reshape", "squeeze", "copy", "pvary", "reshard")
# Each operation's identity element, and the operand positions at which it acts as one.
_IDENTITIES = {"mul": (1, (0, 1)), "sub": (0, (1,))}


class Access(NamedTuple):
    """A value, and the flat index at which a formula reads it."""

    value: JaxprValue
    digits: Digits

    @classmethod
    def whole(cls, value: JaxprValue) -> "Access":
        """Reads the value as if it were the formula's result."""
        return cls(value, flat_index(row_major(value.shape)))

    @property
    def axes(self) -> Axes | None:
        return split_by_axis(self.digits, self.value.shape)

    def of_operand(
        self, operand: JaxprValue, places: Sequence[int] | None = None
    ) -> "Access | None":
        """Returns the matching access to an operand of this value's producer.

        The operand's axes correspond to this value's axes at `places`, by default the leading
        ones, or have size 1.
        """
        if operand.size == 1:
            return Access(operand, ())
        if places is None and operand.shape == self.value.shape:
            return Access(operand, self.digits)
        if (axes := self.axes) is None:
            return None
        pairs = zip(places or range(len(operand.shape)), operand.shape, strict=True)
        return Access(operand, flat_index(axes[place] for place, size in pairs if size != 1))


# Accesses to the same elements. Each is a view of the next, and the last is where they came from.
Chain = tuple[Access, ...]


def is_float(value: JaxprValue) -> bool:
    return str(getattr(value.type, "dtype", None)) in _FLOATS


def is_cast(node: JaxprNode) -> bool:
    return node.op == "convert_element_type" and all(map(is_float, node.inputs + node.outputs))


def rounds(node: JaxprNode) -> bool:
    """Whether it is a float cast that can lose precision."""
    before, after = node.inputs[0].dtype, node.outputs[0].dtype
    return is_cast(node) and before != after and before.itemsize >= after.itemsize


def _passed_on(node: JaxprNode) -> JaxprValue | None:
    """Returns the operand that an elementwise operation passes through unchanged, if any."""
    numbers = [value.constant for value in node.inputs]
    if node.op in _IDENTITIES:
        identity, places = _IDENTITIES[node.op]
        return next((node.inputs[1 - i] for i in places if numbers[i] == identity), None)
    if node.op == "select_n" and isinstance(numbers[0], bool) and numbers.count(None) == 1:
        return node.inputs[1 + numbers[0]]
    return node.inputs[0] if is_cast(node) else None


def _takes_all(node: JaxprNode) -> bool:
    """Whether it is a gather that keeps every element, like `take(x, 0)` on an axis of size 1."""
    if node.op != "gather":
        return False
    operand, indices = node.inputs
    return indices.constant == 0 and indices.size == 1 and operand.size == node.outputs[0].size


def viewed(access: Access) -> Access | None:
    """Returns the access to the value of which this one is a view, or None if it is not a view."""
    if (node := access.value.producer) is None or access.value.constant is not None:
        return None
    reorders = node.op == "reshape" and node.params["dimensions"] is not None
    if (node.op in _RESHAPES and not reorders) or _takes_all(node):
        return Access(node.inputs[0], access.digits)
    if node.op == "broadcast_in_dim":
        return access.of_operand(node.inputs[0], node.params["broadcast_dimensions"])
    if node.op == "transpose":
        order = [*node.params["permutation"]]
        return access.of_operand(node.inputs[0], [order.index(i) for i in range(len(order))])
    operand = _passed_on(node)
    return access.of_operand(operand) if operand else None


def chain(access: Access, stops: Container[JaxprValue] = (), exact: bool = False) -> Chain:
    """Follows views back from the access, as far as a value in `stops`.

    With `exact`, it also stops at a cast that rounds, and at a change of sharding.
    """
    steps = [access]
    while access.value not in stops and (deeper := viewed(access)):
        node = access.value.producer
        if exact and node and (rounds(node) or node.op == "reshard"):
            break
        steps.append(access := deeper)
    return tuple(steps)


def source(value: JaxprValue) -> JaxprValue:
    """Returns the value that is left after looking through all views."""
    return chain(Access.whole(value))[-1].value


def is_view(node: JaxprNode) -> bool:
    return len(node.outputs) == 1 and viewed(Access.whole(node.outputs[0])) is not None
