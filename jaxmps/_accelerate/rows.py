"""Says where each position of the logits lies in an array, and moves arrays between such layouts.

Digits (see views.py) follow reshapes and transposes. Counter 0 runs over the positions, and the
counter `CLASS` over the classes. A slice such as `logits[:, :-1]` is a *cut*, after which counter 0
runs over the positions that are left.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._jax.sharding import spec_of
from .graph import Arrays, JaxprNode
from .sites import Operand
from .views import Access, Arrangement, Axes, Chain, Digit, Digits, flat_index, row_major, size_of

# No reduction of terms.py ever gets this counter.
CLASS = 2**62

_Step = Callable[[jax.Array], jax.Array]


def has_classes(digits: Iterable[Digit]) -> bool:
    return any(digit.counter == CLASS for digit in digits)


def without_classes(axes: Axes) -> Axes:
    return tuple(axis for axis in axes if not has_classes(axis))


def class_axis(access: Access) -> int | None:
    """Returns the axis that holds the classes and nothing else, if there is one."""
    axes = access.axes or ()
    alone = (i for i, axis in enumerate(axes) if len(axis) == 1 and has_classes(axis))
    return next(alone, None) if len(without_classes(axes)) == len(axes) - 1 else None


def in_own_order(shape: Sequence[int], axis: int) -> Digits:
    """Returns the digits of an array that numbers the positions, and has its classes at `axis`."""
    positions = row_major([*shape[:axis], *shape[axis + 1 :]])
    return flat_index([*positions[:axis], (Digit(CLASS, 1, shape[axis]),), *positions[axis:]])


def window_of(node: JaxprNode) -> list[range]:
    """Returns the indices that a `slice` keeps along each axis."""
    starts, limits = node.params["start_indices"], node.params["limit_indices"]
    return [*map(range, starts, limits, node.params["strides"] or [1] * len(starts))]


class Cut(NamedTuple):
    axes: Axes  # of the positions before the cut
    window: tuple[range, ...]

    @property
    def axes_after(self) -> Axes:
        return row_major([*map(len, self.window)])

    def apply(self, array: jax.Array) -> jax.Array:
        return array[*(slice(kept.start, kept.stop, kept.step) for kept in self.window)]

    def undo(self, array: jax.Array) -> jax.Array:
        """Gives the positions that were cut off zeros."""
        pairs = zip(self.window, map(size_of, self.axes), strict=True)
        padding = [(kept.start, size - 1 - kept[-1], kept.step - 1) for kept, size in pairs]
        padding += [(0, 0, 0)] * (array.ndim - len(padding))
        return lax.pad(array, jnp.zeros_like(array, shape=()), padding)


Cuts = tuple[Cut, ...]


def shared_cuts(every: Iterable[Cuts]) -> Cuts:
    """Returns the cuts with which all of them start."""
    alike = itertools.takewhile(lambda cuts: len({*cuts}) == 1, zip(*every, strict=False))
    return tuple(cuts[0] for cuts in alike)


class Route(NamedTuple):
    """The steps that take an array from one layout to another."""

    steps: Sequence[_Step]
    takes_shards: bool  # whether each step can work out the sharding of its result

    def __call__(self, array: jax.Array) -> jax.Array:
        for step in self.steps:
            array = step(array)
        return array


class RowOrder(NamedTuple):
    """The layout of an array that has an entry for each position that is left after the cuts."""

    cuts: Cuts
    axes: Axes

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self.axes))

    def route(self, to: "RowOrder", last: Axes = ()) -> Route | None:
        """`last` has any further axes of the array, such as the classes, which stay last."""
        shared = len(shared_cuts([self.cuts, to.cuts]))
        # Each leg has the axes that its step needs, the step, and the axes that the step leaves.
        legs: list[tuple[Axes, _Step, Axes]]
        legs = [(cut.axes_after, cut.undo, cut.axes) for cut in self.cuts[shared:][::-1]]
        legs += [(cut.axes, cut.apply, cut.axes_after) for cut in to.cuts[shared:]]
        steps: list[_Step] = []
        axes, takes_shards = self.axes, True
        for needed, step, after in [*legs, (to.axes, jnp.asarray, to.axes)]:
            if not (arrangement := Arrangement.of(flat_index(axes + last), needed + last)):
                return None
            shape = [*map(size_of, axes + last)]
            takes_shards &= arrangement.is_reshape or arrangement.keeps_axes(shape)
            steps, axes = [*steps, arrangement, step], after
        return Route(steps, takes_shards)


@dataclasses.dataclass(frozen=True)
class Given:
    """A value of the program that is read for each position, such as the labels or a mask."""

    operand: Operand
    rows: RowOrder
    last: Axes = ()  # see `RowOrder.route`

    @classmethod
    def of(cls, chain: Chain, rows: RowOrder, last: Axes = ()) -> "Given | None":
        operand = Operand.best_of(chain, rows.axes + last, may_reshape=True)
        return cls(operand, rows, last) if operand else None

    def can_reach(self, to: RowOrder) -> bool:
        route = self.rows.route(to, self.last)
        return bool(route and (route.takes_shards or not any(spec_of(self.operand.value.type))))

    def onto(self, to: RowOrder, arrays: Arrays) -> jax.Array:
        route, shape = self.rows.route(to, self.last), (*self.rows.shape, *map(size_of, self.last))
        assert route
        return route(jnp.broadcast_to(self.operand(arrays), shape))
