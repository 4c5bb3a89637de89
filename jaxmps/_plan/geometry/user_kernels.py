"""The grid of a user's kernel."""

import math
from collections.abc import Sequence

from ..._msl.variants import Variant
from ..plan import Grid
from .setting import ceil_div

# What one thread of an unknown kernel is taken to cost, in elements visited.
_COST_PER_THREAD = 16


def user_grid(
    variant: Variant, grid: Sequence[int], threadgroup: Sequence[int], elements: int
) -> tuple[Grid, list[int]]:
    """The launch's grid, and its threadgroups along each axis. `grid` counts threads."""
    counts = [ceil_div(threads, size) for threads, size in zip(grid, threadgroup, strict=True)]
    cost = max(_COST_PER_THREAD * math.prod(grid), elements)
    return Grid(variant, math.prod(counts), math.prod(threadgroup), cost), counts
