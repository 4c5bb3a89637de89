"""Chooses a walk for an array."""

from collections.abc import Iterable

from .._runtime.plan import Buffer, Plan
from . import cpu, gpu
from .walk import Extent, Purpose, Walk


def pack_width(buffers: Iterable[Buffer | None]) -> int:
    """Lanes for a GPU thread: 16 bytes of the narrowest of the large arrays."""
    return 8 if any(b is not None and b.dtype.itemsize < 4 for b in buffers) else 4


def choose_walk(plan: Plan, extent: Extent, width: int, purpose: Purpose) -> Walk:
    if extent.channels == 1:
        extent = extent._replace(outer=1, inner=extent.outer * extent.inner)
    outer, channels, inner, _ = extent
    # Short or unaligned runs are better read as columns, if there are enough rows to sum.
    is_unaligned = inner % width != 0 and inner < 1024 and not plan.target.is_cpu
    # Each column leaves four partial results, which must stay small beside the array.
    enough_rows = 96 if plan.target.is_cpu and purpose is Purpose.REDUCE else 64
    by_columns = (
        purpose in (Purpose.MAP, Purpose.REDUCE)
        and channels > 1
        and (inner == 1 or (outer >= enough_rows and (inner < 64 or is_unaligned)))
        and channels * inner < 2**28  # a column's number must fit 32 bits, even after folding
    )
    if plan.target.is_cpu:
        return cpu.choose(plan, extent, purpose, by_columns)
    return gpu.choose(plan, extent, width, purpose, by_columns)
