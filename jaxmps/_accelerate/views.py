"""Looks through the operations that only move, copy or cast elements."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from .digits import Axes, Digits, by_axis, counting, joined
from .graph import JaxprNode, JaxprValue

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_RESHAPES = ("reshape", "squeeze", "copy", "pvary", "reshard")
# The number that leaves the other operand as it is, and the places where it may stand.
_NEUTRAL = {"mul": (1, (0, 1)), "sub": (0, (1,))}


class Access(NamedTuple):
    """A value, and which of its elements a formula reads."""

    value: JaxprValue
    digits: Digits

    @classmethod
    def whole(cls, value: JaxprValue) -> "Access":
        return cls(value, joined(counting(value.shape)))

    @property
    def axes(self) -> Axes | None:
        return by_axis(self.digits, self.value.shape)

    def of_operand(
        self, operand: JaxprValue, places: Sequence[int] | None = None
    ) -> "Access | None":
        """The operand's axes are this value's at `places`, by default its first, or have size 1."""
        if operand.size == 1:
            return Access(operand, ())
        if places is None and operand.shape == self.value.shape:
            return Access(operand, self.digits)
        if (axes := self.axes) is None:
            return None
        pairs = zip(places or range(len(operand.shape)), operand.shape, strict=True)
        return Access(operand, joined(axes[place] for place, size in pairs if size != 1))


# Accesses to the same elements, each one step nearer to where they were computed.
Chain = tuple[Access, ...]


def is_float(value: JaxprValue) -> bool:
    return str(getattr(value.type, "dtype", None)) in _FLOATS


def is_cast(node: JaxprNode) -> bool:
    return node.op == "convert_element_type" and all(map(is_float, node.inputs + node.outputs))


def rounds(node: JaxprNode) -> bool:
    before, after = node.inputs[0].dtype, node.outputs[0].dtype
    return is_cast(node) and before != after and before.itemsize >= after.itemsize


def _passed_on(node: JaxprNode) -> JaxprValue | None:
    """The operand that an elementwise operation gives back as it is."""
    numbers = [value.constant for value in node.inputs]
    if node.op in _NEUTRAL:
        neutral, places = _NEUTRAL[node.op]
        return next((node.inputs[1 - i] for i in places if numbers[i] == neutral), None)
    if node.op == "select_n" and isinstance(numbers[0], bool) and numbers.count(None) == 1:
        return node.inputs[1 + numbers[0]]
    return node.inputs[0] if is_cast(node) else None


def _takes_all(node: JaxprNode) -> bool:
    """As does `take(x, 0, axis)` on an axis of size 1."""
    if node.op != "gather":
        return False
    operand, indices = node.inputs
    return indices.constant == 0 and indices.size == 1 and operand.size == node.outputs[0].size


def beneath(access: Access) -> Access | None:
    """None unless the value is a view of another."""
    if (node := access.value.producer) is None or access.value.constant is not None:
        return None
    if (node.op in _RESHAPES and not _reorders(node)) or _takes_all(node):
        return Access(node.inputs[0], access.digits)
    if node.op == "broadcast_in_dim":
        return access.of_operand(node.inputs[0], node.params["broadcast_dimensions"])
    if node.op == "transpose":
        order = [*node.params["permutation"]]
        return access.of_operand(node.inputs[0], [order.index(i) for i in range(len(order))])
    operand = _passed_on(node)
    return access.of_operand(operand) if operand else None


def _reorders(node: JaxprNode) -> bool:
    return node.op == "reshape" and node.params["dimensions"] is not None


def chain(access: Access, stops: Container[JaxprValue] = (), exact: bool = False) -> Chain:
    """With `exact`, it ends where the values on the two sides differ: in rounding or sharding."""
    steps = [access]
    while access.value not in stops and (deeper := beneath(access)):
        node = access.value.producer
        if exact and node and (rounds(node) or node.op == "reshard"):
            break
        steps.append(access := deeper)
    return tuple(steps)


def source(value: JaxprValue) -> JaxprValue:
    """The value of which this one is a view."""
    return chain(Access.whole(value))[-1].value
