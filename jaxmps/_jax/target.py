"""Where a call will run."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeVar

import jax
from jax import lax

from .._backends.backend import Backend
from .._plan.geometry.setting import TYPICAL_BATCH
from .arrays import is_static
from .sharding import Names

_Tree = TypeVar("_Tree")


@dataclasses.dataclass(frozen=True)
class Target:
    backend: Backend | None  # None only for a composite operation, which is then all plain JAX
    devices: int = 1  # that XLA may spread the call over, in a way that tracing cannot see
    items: int = 1  # in the leading batch axes, over all devices
    is_on_cpu: bool = False  # whether XLA's own code runs on one
    is_on_plugin: bool = False  # whether jax-mps runs that code
    across: Names = ()  # `Partition.across`, where the call has one device's shards
    interleaved: tuple[int, ...] = ()  # see `PlanSite.interleaved`

    @property
    def kernel_backend(self) -> Backend:
        assert self.backend is not None
        return self.backend

    @property
    def items_per_device(self) -> int:
        return max(1, self.items // self.devices)

    def mapped(self, count: int) -> "Target":
        """The target for one item of a further batch axis."""
        return dataclasses.replace(
            self, items=self.items * (count if isinstance(count, int) else TYPICAL_BATCH)
        )

    def is_one_piece(self, shape: Sequence[int]) -> bool:
        """Whether an array of this shape is sure to be whole, in one call on one device."""
        is_fixed = is_static(shape)
        return self.devices == 1 and not self.across and is_fixed

    def piece_count(self, size: int) -> int:
        """Of an axis, so that however XLA shards it, each device holds whole pieces."""
        return math.gcd(size, self.devices) if isinstance(size, int) else 1

    def total(self, tree: _Tree) -> _Tree:
        """The sum over the shards of the reduced axes."""
        return lax.psum(tree, self.across) if self.across else tree


def require_static(item: object) -> None:
    """Launches are sized from the shapes of one item."""
    for array in jax.tree.leaves(item):
        if symbolic := [size for size in array.shape if not isinstance(size, int)]:
            raise ValueError(
                f"jaxmps: only the batch axis, axis 0, may have a symbolic size; got {symbolic[0]} "
                'on another. Fix that size, or pass backend="reference".'
            )
