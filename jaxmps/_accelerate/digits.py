"""Tracks which element of one array corresponds to which element of another, across reshapes.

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
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp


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

    def __call__(self, array: jax.Array) -> jax.Array:
        if self.transposes:
            array = array.reshape([digit.size for digit in self.source]).transpose(self._order)
        if array.size != math.prod(self.shape):
            pieces = [*itertools.chain(*self._spanned)]
            array = array.reshape([d.size if d in self.source else 1 for d in pieces])
            array = jnp.broadcast_to(array, [digit.size for digit in pieces])
        return array.reshape(self.shape)
