"""Where a call will run, and how its work is cut up for several devices."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from .._backends.backend import Backend
from .._plan.geometry.setting import TYPICAL_BATCH

_Operands = TypeVar("_Operands")
_Results = TypeVar("_Results")


@dataclasses.dataclass(frozen=True)
class Target:
    backend: Backend | None  # None only for a composite operation, which is then all plain JAX
    devices: int = 1  # that XLA may spread the call over, which tracing cannot see
    items: int = 1  # in the leading batch axes, over all devices
    is_on_cpu: bool = False  # whether XLA's own code runs on one

    @property
    def kernel_backend(self) -> Backend:
        assert self.backend is not None
        return self.backend

    @property
    def items_per_device(self) -> int:
        return max(1, self.items // self.devices)

    def mapped(self, count: object) -> "Target":
        """The target for one item of a further batch axis."""
        return dataclasses.replace(
            self, items=self.items * (count if isinstance(count, int) else TYPICAL_BATCH)
        )

    def is_one_piece(self, shape: Sequence[object]) -> bool:
        """Whether `map_shards` is sure to leave an array of this shape whole."""
        return self.devices == 1 and all(isinstance(size, int) for size in shape)

    def map_shards(
        self,
        function: Callable[["Target", _Operands], _Results],
        operands: _Operands,
        split: object,
    ) -> _Results:
        """`function(target, operands)` on pieces of axis 0, with each result's pieces stacked.

        `split` is a pytree prefix of bools: the other operands go whole to every piece. However
        XLA shards axis 0, each device then holds whole pieces, and nothing is gathered.
        """
        flags = jax.tree.broadcast(split, operands)
        pairs = zip(jax.tree.leaves(flags), jax.tree.leaves(operands), strict=True)
        length = next((array.shape[0] for flag, array in pairs if flag), None)

        def run(target: Target, piece: _Operands) -> _Results:
            require_static(piece)
            return function(target, piece)

        if length is None:
            return jax.tree.map(lambda result: result[None], run(self, operands))
        count = math.gcd(length, self.devices) if isinstance(length, int) else length
        pieces = jax.tree.map(
            lambda flag, a: a.reshape(count, length // count, *a.shape[1:]) if flag else a,
            flags,
            operands,
        )
        in_axes = jax.tree.map(lambda flag: 0 if flag else None, flags)
        return jax.vmap(lambda piece: run(self.mapped(count), piece), (in_axes,))(pieces)


def require_static(item: object) -> None:
    """Launches are sized from the shapes of one item."""
    for array in jax.tree.leaves(item):
        if symbolic := [size for size in array.shape if not isinstance(size, int)]:
            raise ValueError(
                f"jaxmps: only the batch axis, axis 0, may have a symbolic size; got {symbolic[0]} "
                'on another. Fix that size, or pass backend="reference".'
            )


def join_shards(stacked: _Results, was_split: bool) -> _Results:
    """Results of `map_shards` made whole: joined along axis 0, or else summed."""

    def join(pieces: jax.Array) -> jax.Array:
        if was_split:
            return pieces.reshape(pieces.shape[0] * pieces.shape[1], *pieces.shape[2:])
        return pieces[0] if pieces.shape[0] == 1 else pieces.sum(0, dtype=pieces.dtype)

    return jax.tree.map(join, stacked)
