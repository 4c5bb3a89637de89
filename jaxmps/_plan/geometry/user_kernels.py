"""Grids for a user's kernel, and for filling its outputs."""

import math
from collections.abc import Sequence

from ..._msl.params import Fields
from ..._msl.variants import Layout, Variant
from ..plan import Buffer, Grid
from .setting import Setting, ceil_div

# What one thread of an unknown kernel is taken to cost, in elements visited.
_COST_PER_THREAD = 16
# Words of eight bytes that each thread fills.
_FILL_WORDS_ON_CPU = 8192
_FILL_WORDS_ON_GPU = 4


def fill_grid(setting: Setting, buffer: Buffer) -> tuple[Grid, Fields]:
    """See native/kernels/lib/fill.metal."""
    threads = setting.threads
    words = _FILL_WORDS_ON_CPU if setting.device.is_cpu else _FILL_WORDS_ON_GPU
    threadgroups = ceil_div(buffer.nbytes, 8 * threads * words)
    grid = Grid(setting.variant(8, Layout.ALIGNED), threadgroups, threads, buffer.size)
    return grid, {"bytes": buffer.nbytes, "threads": threads, "words": words}


def user_grid(
    variant: Variant, grid: Sequence[int], threadgroup: Sequence[int], elements: int
) -> tuple[Grid, list[int]]:
    """The launch's grid, and its threadgroups along each axis. `grid` counts threads."""
    counts = [ceil_div(threads, size) for threads, size in zip(grid, threadgroup, strict=True)]
    cost = max(_COST_PER_THREAD * math.prod(grid), elements)
    return Grid(variant, math.prod(counts), math.prod(threadgroup), cost), counts
