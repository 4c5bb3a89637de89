"""Auto meshes: cuts a call into pieces, so that XLA can shard it in any way without gathering."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from .arrays import is_static, summed_to
from .operation import Target, require_static
from .workarounds import uses_shardy

_Operands = TypeVar("_Operands")
_Results = TypeVar("_Results")
_Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Pieces:
    """Each piece is one item of a batched call. An array has the rank of `shape` or more, and may
    broadcast along its axes; or else it is a scalar."""

    target: Target
    shape: _Shape
    counts: _Shape  # along each axis
    # Whether a piece has the axes of `shape` as one. No array is then copied to make the pieces.
    are_rows: bool = False

    @classmethod
    def along_axis_0(cls, target: Target, shape: _Shape) -> "Pieces":
        """A symbolic size is cut into single entries."""
        counts = (target.piece_count(n) if isinstance(n, int) else n for n in shape[:1])
        return cls(target, shape[:1], tuple(counts))

    @classmethod
    def of(cls, target: Target, shape: _Shape, counts: _Shape, arrays: object) -> "Pieces":
        """`counts` are for the first axes, and `arrays` the operands and results or their types."""
        if math.prod(counts[1:]) == 1 or not is_static(shape):
            return cls.along_axis_0(target, shape)
        shape = shape[: len(counts)]
        # Arrays may differ along axis 0 alone if each of its entries is a piece.
        for start, own in enumerate([counts, (shape[0], *counts[1:])]):
            leads = (x.shape[start : len(shape)] for x in jax.tree.leaves(arrays))
            are_rows = all(lead == shape[start:] or math.prod(lead) == 1 for lead in leads)
            if are_rows and uses_shardy():
                return cls(target, shape, own, True)
        return cls(target, shape, counts)

    @property
    def is_copied(self) -> bool:
        return len(self.shape) > 1 and not self.are_rows

    def _spanned(self, shape: _Shape) -> list[bool]:
        sizes = shape or (1,) * len(self.shape)
        return [own == size != 1 for own, size in zip(sizes, self.shape, strict=False)]

    def _factors(self, shape: _Shape) -> list[tuple[int, int]]:
        """For each axis of such an array, its number of pieces and their size."""
        axes = zip(self._spanned(shape), self.shape, self.counts, strict=True)
        return [(count, size // count) if spans else (1, 1) for spans, size, count in axes]

    def piece_shape(self, shape: _Shape) -> _Shape:
        if not shape:
            return ()
        sizes = [size for _, size in self._factors(shape)]
        return (*([math.prod(sizes)] if self.are_rows else sizes), *shape[len(self.shape) :])

    def are_summed(self, shape: _Shape) -> bool:
        """Whether several pieces add to each element of a result."""
        return [count for count, _ in self._factors(shape)] != list(self.counts)

    def cut(self, array: jax.Array) -> jax.Array:
        """With a leading axis for each of `shape`, of size 1 where the pieces share the array."""
        rank, factors = len(self.shape), self._factors(array.shape)
        split = array.reshape(*_chained(factors), *array.shape[rank:])
        moved = jnp.moveaxis(split, range(0, 2 * rank, 2), range(rank))
        return moved.reshape((*(count for count, _ in factors), *self.piece_shape(array.shape)))

    def map(
        self, function: Callable[[Target, _Operands], _Results], operands: _Operands
    ) -> _Results:
        """`function(target, operands)` on each piece, with a leading axis for each of `shape`."""
        target = functools.reduce(Target.mapped, self.counts, self.target)
        sizes = tuple(size for _, size in self._factors(self.shape))
        if self.are_rows and math.prod(sizes) > 1:
            target = dataclasses.replace(target, interleaved=sizes)
        leaves, structure = jax.tree.flatten(operands)

        def run(axis: int, *arrays: jax.Array) -> _Results:
            if axis == len(self.shape):
                require_static(arrays)
                return function(target, jax.tree.unflatten(structure, arrays))
            axes = [0 if x.shape[0] == self.counts[axis] else None for x in arrays]
            given = [x if own == 0 else x[0] for x, own in zip(arrays, axes, strict=True)]
            return jax.vmap(functools.partial(run, axis + 1), axes)(*given)

        return run(0, *map(self.cut, leaves))

    def join(self, stacked: jax.Array, shape: _Shape | None = None) -> jax.Array:
        """A result of `map` made whole. It is summed along the axes that its `shape` lacks."""
        rank = len(self.shape)
        if shape is None:
            shape = (*self.shape, *stacked.shape[rank + (1 if self.are_rows else rank) :])
        factors = self._factors(shape)
        stacked = summed_to(stacked, [count for count, _ in factors])
        split = stacked.reshape(*_chained(zip(*factors, strict=True)), *shape[rank:])
        return jnp.moveaxis(split, range(rank), range(0, 2 * rank, 2)).reshape(shape)

    def total(self, stacked: jax.Array) -> jax.Array:
        """The sum of the pieces' results."""
        rest = stacked.shape[len(self.shape) :]
        return self.join(stacked, (1,) * len(self.shape) + rest).reshape(rest)


def _chained(parts: Iterable[Sequence[int]]) -> list[int]:
    return [size for part in parts for size in part]


def up_to_last_cut(counts: Iterable[int]) -> _Shape:
    """Arrays may then broadcast along the remaining axes in any way, without being copied."""
    return tuple(itertools.dropwhile(lambda count: count == 1, [*counts][::-1]))[::-1]
