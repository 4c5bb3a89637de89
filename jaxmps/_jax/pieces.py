"""Auto meshes: cuts a call into pieces, so that XLA can shard it in any way without gathering.

On an Auto mesh a call knows how many devices there are, but not how XLA will shard its arrays, and
XLA can split a custom call only along its batch axes. So with 4 devices, an x of shape (32, 100) is
cut into 4 *pieces* of shape (8, 100), and each piece is one item of a batched call. Whether XLA
then uses 1, 2 or 4 shards, every device holds whole pieces.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp

from .._plan.device import is_static
from .arrays import Pytree, Tree, summed_to
from .operation import Target, require_static
from .primitive import map_items
from .sharding import Typed
from .workarounds import uses_shardy

_Results = TypeVar("_Results")
_Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Pieces:
    """A way to cut arrays into equal pieces along their leading axes. Use `map`, and then `join`.

    Each array is a scalar, or has leading axes that broadcast to `shape`.
    """

    target: Target
    shape: _Shape  # the sizes of the leading axes
    counts: _Shape  # the number of pieces along each of them
    # Whether a piece has those axes flattened into one axis of rows. The cut then copies nothing,
    # even along several axes: see `BatchedCall.interleaved`.
    are_rows: bool = False

    @classmethod
    def along_axis_0(cls, target: Target, shape: _Shape) -> "Pieces":
        """Cuts only axis 0. If its size is symbolic, each of its entries is a piece."""
        counts = (target.piece_count(n) if isinstance(n, int) else n for n in shape[:1])
        return cls(target, shape[:1], tuple(counts))

    @classmethod
    def of(cls, target: Target, shape: _Shape, counts: _Shape, arrays: Pytree[Typed]) -> "Pieces":
        """Cuts the first axes into `counts` pieces, as rows if the operands and results allow."""
        if math.prod(counts[1:]) == 1 or not is_static(shape):
            return cls.along_axis_0(target, shape)
        shape = shape[: len(counts)]
        # To be cut as rows, each array must have all of those axes or broadcast along all. Axis 0
        # is exempt if each of its entries is a piece, which is the second choice.
        for start, own in enumerate([counts, (shape[0], *counts[1:])]):
            leads = (x.shape[start : len(shape)] for x in jax.tree.leaves(arrays))
            are_rows = all(lead == shape[start:] or math.prod(lead) == 1 for lead in leads)
            if are_rows and uses_shardy():
                return cls(target, shape, own, True)
        return cls(target, shape, counts)

    @property
    def is_copied(self) -> bool:
        return len(self.shape) > 1 and not self.are_rows

    def _factors(self, shape: _Shape) -> list[tuple[int, int]]:
        """The number of pieces and their size, for each leading axis of an array of this shape."""
        axes = zip(shape or (1,) * len(self.shape), self.shape, self.counts, strict=False)
        return [(n, size // n) if own == size != 1 else (1, 1) for own, size, n in axes]

    def piece_shape(self, shape: _Shape) -> _Shape:
        if not shape:
            return ()
        sizes = [size for _, size in self._factors(shape)]
        return (*([math.prod(sizes)] if self.are_rows else sizes), *shape[len(self.shape) :])

    def are_summed(self, shape: _Shape) -> bool:
        """Whether several pieces add to each element of a result."""
        return [count for count, _ in self._factors(shape)] != list(self.counts)

    def cut(self, array: jax.Array) -> jax.Array:
        """Stacks the pieces along one batch axis for each count, of size 1 where it broadcasts."""
        rank, factors = len(self.shape), self._factors(array.shape)
        split = array.reshape(*itertools.chain(*factors), *array.shape[rank:])
        moved = jnp.moveaxis(split, range(0, 2 * rank, 2), range(rank))
        return moved.reshape((*(count for count, _ in factors), *self.piece_shape(array.shape)))

    def map(self, function: Callable[[Target, Tree], _Results], operands: Tree) -> _Results:
        """Calls `function(target, operands)` on each piece, and stacks the results."""
        target = functools.reduce(Target.mapped, self.counts, self.target)
        sizes = tuple(size for _, size in self._factors(self.shape))
        if self.are_rows and math.prod(sizes) > 1:
            target = dataclasses.replace(target, interleaved=sizes)
        leaves, structure = jax.tree.flatten(operands)

        def run(*arrays: jax.Array) -> _Results:
            require_static(arrays)
            return function(target, jax.tree.unflatten(structure, arrays))

        return map_items(run, len(self.shape), *map(self.cut, leaves))

    def join(self, stacked: jax.Array, shape: _Shape | None = None) -> jax.Array:
        """Puts a result of `map` together. It is summed along the axes where `shape` has size 1."""
        rank = len(self.shape)
        if shape is None:
            shape = (*self.shape, *stacked.shape[rank + (1 if self.are_rows else rank) :])
        factors = self._factors(shape)
        stacked = summed_to(stacked, [count for count, _ in factors])
        split = stacked.reshape(*itertools.chain(*zip(*factors, strict=True)), *shape[rank:])
        return jnp.moveaxis(split, range(rank), range(0, 2 * rank, 2)).reshape(shape)

    def total(self, stacked: jax.Array) -> jax.Array:
        """The sum of the pieces' results."""
        rest = stacked.shape[len(self.shape) :]
        return self.join(stacked, (1,) * len(self.shape) + rest).reshape(rest)


def up_to_last_cut(counts: Iterable[int]) -> _Shape:
    """Drops trailing counts of 1, so that arrays may broadcast along those axes without a copy."""
    return tuple(itertools.dropwhile(lambda count: count == 1, [*counts][::-1]))[::-1]
