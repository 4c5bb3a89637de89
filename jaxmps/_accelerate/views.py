"""Looks through *views*, and tracks which element of a view is which element of its source.

A view only moves, copies or casts elements. Reshapes, transposes, broadcasts, float casts and
multiplications by 1 are all views.

A formula is a nest of loops. One loop *counter*, number 0, runs over the flat index of the
formula's result, and each reduction adds another counter. The flat index at which the formula reads
an array is then a mixed-radix number. Each of its *digits* is `counter // unit % size`.

For a result of shape (2, 6), a vector along the last axis is read at `[Digit(0, 1, 6)]`, and one
along the first at `[Digit(0, 6, 2)]`. A reshape leaves the digits as they are, a transpose reorders
them, and a broadcast adds some. So comparing digits shows which axes a norm reduces over.
"""

import dataclasses
import itertools
import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._jax.sharding import reshaped, spec_after_reshape
from .graph import JaxprNode, JaxprValue

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_RESHAPES = ("reshape", "squeeze", "copy", "pvary", "reshard")
# Each operation's identity element, and the operand positions at which it acts as one.
_IDENTITIES = {"mul": (1, (0, 1)), "sub": (0, (1,))}


class Digit(NamedTuple):
    """`counter // unit % size`."""

    counter: int
    unit: int
    size: int

    @property
    def end(self) -> int:
        return self.unit * self.size

    def overlaps(self, other: "Digit") -> bool:
        """Both digits must belong to the same counter."""
        return self.unit < other.end and other.unit < self.end


Digits = tuple[Digit, ...]  # most significant first
Axes = tuple[Digits, ...]  # the digits of each axis; an axis of size 1 has none


def size_of(digits: Iterable[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


def row_major(shape: Sequence[int], counter: int = 0, unit: int = 1) -> Axes:
    """Returns the digits of each axis of a row-major array whose flat index is the counter."""
    return tuple(
        (Digit(counter, unit * math.prod(shape[axis + 1 :]), size),) * (size != 1)
        for axis, size in enumerate(shape)
    )


def flat_index(axes: Iterable[Digits]) -> Digits:
    """Concatenates the axes into a flat index, and merges neighbouring digits where it can."""
    digits: list[Digit] = []
    for digit in itertools.chain(*axes):
        if digits and digits[-1][:2] == (digit.counter, digit.end) and digit.counter >= 0:
            digit = digit._replace(size=digit.size * digits.pop().size)
        digits.append(digit)
    return tuple(digits)


def split_by_axis(digits: Digits, shape: Sequence[int]) -> Axes | None:
    """Divides a flat index among the axes. Returns None if a digit does not split evenly."""
    rest = [*digits]
    axes: list[Digits] = []
    for size in reversed(shape):
        axis: list[Digit] = []
        while (missing := size // size_of(axis)) > 1:
            digit = rest.pop()
            if missing % digit.size:
                if digit.size % missing or digit.counter < 0:
                    return None
                rest.append(Digit(digit.counter, digit.unit * missing, digit.size // missing))
                digit = digit._replace(size=missing)
            axis.insert(0, digit)
        axes.insert(0, tuple(axis))
    return tuple(axes)


def split_at(digits: Iterable[Digit], others: Sequence[Digit]) -> Digits | None:
    """Splits the digits wherever one of `others` starts or ends. Returns None if that is uneven."""
    pieces = []
    for digit in digits:
        ends = {
            n for other in others if other.counter == digit.counter for n in (other.unit, other.end)
        }
        inside = sorted((n for n in ends if digit.unit < n < digit.end), reverse=True)
        for high, low in itertools.pairwise([digit.end, *inside, digit.unit]):
            if high % low:
                return None
            pieces.append(Digit(digit.counter, low, high // low))
    return tuple(pieces)


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """The reshapes, transpose and broadcast that lay an array's elements out along given axes."""

    source: Digits
    target: Axes

    @classmethod
    def of(cls, digits: Digits, target: Axes) -> "Arrangement | None":
        """Returns None if the array has a digit that the target lacks."""
        every = [*digits, *itertools.chain(*target)]
        source, *axes = (split_at(part, every) for part in (digits, *target))
        pieces = tuple(axis for axis in axes if axis is not None)
        if source is None or len(pieces) < len(axes) or len({*source}) < len(source):
            return None
        return cls(source, pieces) if {*source} <= {*itertools.chain(*pieces)} else None

    @property
    def _spanned(self) -> Axes:
        return tuple(axis if {*axis} & {*self.source} else () for axis in self.target)

    @property
    def shape(self) -> tuple[int, ...]:
        """The result has size 1 on the axes along which the array is constant."""
        return tuple(map(size_of, self._spanned))

    @property
    def _order(self) -> list[int]:
        return [self.source.index(d) for d in itertools.chain(*self.target) if d in self.source]

    @property
    def transposes(self) -> bool:
        return self._order != sorted(self._order)

    def keeps_axes(self, shape: Sequence[int]) -> bool:
        """Whether an array of that shape needs none of its axes split or merged."""
        return sorted(n for n in shape if n != 1) == sorted(n for n in self.shape if n != 1)

    @property
    def is_reshape(self) -> bool:
        return not self.transposes and size_of(self.source) == math.prod(self.shape)

    def __call__(self, array: jax.Array) -> jax.Array:
        if self.is_reshape and not self.keeps_axes(array.shape):
            return reshaped(array, self.shape, spec_after_reshape(array, self.shape))
        if self.transposes:
            array = array.reshape([digit.size for digit in self.source]).transpose(self._order)
        if array.size != math.prod(self.shape):
            pieces = [*itertools.chain(*self._spanned)]
            array = array.reshape([d.size if d in self.source else 1 for d in pieces])
            array = jnp.broadcast_to(array, [digit.size for digit in pieces])
        return array.reshape(self.shape)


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


def is_returned(value: JaxprValue) -> bool:
    """Whether the value, or any view of it, is a result of the program."""
    return value.is_result or any(is_view(n) and is_returned(n.outputs[0]) for n in value.users)


def users_of_views(value: JaxprValue) -> list[JaxprNode]:
    """Returns the users of the value and of its views."""
    return [
        n
        for user in value.users
        for n in (users_of_views(user.outputs[0]) if is_view(user) else [user])
    ]
