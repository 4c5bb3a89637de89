"""Says which element of one array goes with which element of another, through any reshapes.

An element is named by counters. Counter 0 is the flat position in a formula's result, and each
reduction has one more. An array's own flat position is then a number whose digits are cut from the
counters. For a result of shape (2, 6), a vector along the last axis has `Digit(0, 1, 6)`.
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
        """For digits of one counter."""
        return self.unit < other.end and other.unit < self.end


Digits = tuple[Digit, ...]  # most significant first
Axes = tuple[Digits, ...]  # an axis of size 1 has none


def size_of(digits: Iterable[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


def counting(shape: Sequence[int], counter: int = 0, unit: int = 1) -> Axes:
    """The axes of an array whose flat position is the counter."""
    return tuple(
        (Digit(counter, unit * math.prod(shape[axis + 1 :]), size),) * (size != 1)
        for axis, size in enumerate(shape)
    )


def joined(axes: Iterable[Digits]) -> Digits:
    """The flat position, in as few digits as can give it."""
    digits: list[Digit] = []
    for digit in itertools.chain(*axes):
        if digits and digits[-1][:2] == (digit.counter, digit.end) and digit.counter >= 0:
            digit = digit._replace(size=digit.size * digits.pop().size)
        digits.append(digit)
    return tuple(digits)


def by_axis(digits: Digits, shape: Sequence[int]) -> Axes | None:
    """None if an axis ends where no digit can be cut."""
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


def cut(digits: Iterable[Digit], others: Sequence[Digit]) -> Digits | None:
    """Cut wherever one of the others starts or ends. None if that leaves a fraction."""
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
    """The reshapes and the transposition that bring an array's elements onto given axes."""

    source: Digits
    target: Axes

    @classmethod
    def of(cls, digits: Digits, target: Axes) -> "Arrangement | None":
        """None if the array varies in a way that the target does not."""
        every = [*digits, *itertools.chain(*target)]
        source, *axes = (cut(part, every) for part in (digits, *target))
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
        """Whether it splits and joins no axis of such an array."""
        return sorted(n for n in shape if n != 1) == sorted(n for n in self.shape if n != 1)

    def __call__(self, array: jax.Array) -> jax.Array:
        if self.transposes:
            array = array.reshape([digit.size for digit in self.source]).transpose(self._order)
        if array.size != math.prod(self.shape):
            pieces = [*itertools.chain(*self._spanned)]
            array = array.reshape([d.size if d in self.source else 1 for d in pieces])
            array = jnp.broadcast_to(array, [digit.size for digit in pieces])
        return array.reshape(self.shape)
