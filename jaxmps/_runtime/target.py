"""Where a call will run, and how its work is cut up for several devices."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

# Stands in for a symbolic batch size when launches are sized; any value gives right results.
_TYPICAL_BATCH = 32


@dataclasses.dataclass(frozen=True)
class Target:
    backend: str
    devices: int = 1  # that XLA may spread the call over, which tracing cannot see
    items: int = 1  # in the leading batch axes, over all devices

    @property
    def is_cpu(self) -> bool:
        """Whether threadgroups have one thread. The simulator has a GPU's geometry."""
        return self.backend == "cpu"

    @property
    def threadgroup_bytes(self) -> int:
        """The most that a launch may use. Metal's validators count it twice against 32 KiB."""
        return 16 << 10 if self.backend == "metal" else 32 << 10

    @property
    def items_per_device(self) -> int:
        return max(1, self.items // self.devices)

    def mapped(self, count: Any) -> "Target":
        """The target for one item of a further batch axis."""
        return dataclasses.replace(
            self, items=self.items * (count if isinstance(count, int) else _TYPICAL_BATCH)
        )

    def is_one_piece(self, shape: Sequence[object]) -> bool:
        """Whether `map_shards` is sure to leave an array of this shape whole."""
        return self.devices == 1 and all(isinstance(size, int) for size in shape)

    def map_shards(self, function: Callable[..., Any], operands: Any, split: Any) -> Any:
        """`function(target, operands)` on pieces of axis 0, with each result's pieces stacked.

        `split` is a pytree prefix of bools: the other operands go whole to every piece. However
        XLA shards axis 0, each device then holds whole pieces, and nothing is gathered.
        """
        flags = jax.tree.broadcast(split, operands)
        pairs = zip(jax.tree.leaves(flags), jax.tree.leaves(operands), strict=True)
        length = next((array.shape[0] for flag, array in pairs if flag), None)

        def run(target: Target, piece: Any) -> Any:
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


def require_static(item: Any) -> None:
    """Launches are sized from the shapes of one item."""
    for array in jax.tree.leaves(item):
        if symbolic := [size for size in array.shape if not isinstance(size, int)]:
            raise ValueError(
                f"jaxmps: only the batch axis, axis 0, may have a symbolic size; got {symbolic[0]} "
                'on another. Fix that size, or pass backend="reference".'
            )


def join_shards(stacked: jax.Array | None, was_split: bool = True) -> Any:
    """A result of `map_shards` made whole: joined along axis 0, or else summed."""
    if stacked is None:
        return None
    if was_split:
        return stacked.reshape(stacked.shape[0] * stacked.shape[1], *stacked.shape[2:])
    return stacked[0] if stacked.shape[0] == 1 else stacked.sum(0, dtype=stacked.dtype)
