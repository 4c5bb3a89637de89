"""Walks for a CPU, whose threadgroups are one thread with a wide pack."""

import math

from .._runtime.plan import Plan
from .walk import MAX_CHAIN, Extent, Purpose, Walk, ceil_div, variant_for

# A short pack lets loads, arithmetic and stores overlap.
LANES = 128
# A longer one spreads a fixed cost: of summing its lanes, or of its ends being parts of lines.
LONG_LANES = 256
# A row is read whole if it can be: a part of each row defeats the processor's prefetching.
ROW_LANES = 1024
# Steps that repay a threadgroup's set-up.
SLICE_STEPS = 128
FOLDED_ROWS = 64
# From this many elements on, an output would not be in cache for its reader anyway.
STREAM_ELEMENTS = 1 << 21


def _even_lanes(length: int, most: int) -> int:
    """Cuts a length into nearly equal packs of whole vectors."""
    return ceil_div(ceil_div(length, ceil_div(length, most)), 16) * 16


def _columns(plan: Plan, extent: Extent) -> Walk:
    period = extent.channels * extent.inner
    # Folding fills the lanes but multiplies the set-up, so it must leave enough rows.
    most = max(1, min(ROW_LANES // period, extent.outer // FOLDED_ROWS))
    # Whole cache lines matter most: streaming part of one is slow.
    folds = min(range(1, most + 1), key=lambda n: (n * period % 16 != 0, abs(n * period - LANES)))
    lanes = _even_lanes(folds * period, ROW_LANES)
    return Walk(extent, variant_for(plan, 0, "SOLO"), False, 1, 1, lanes, folds)


def _planar(plan: Plan, extent: Extent, purpose: Purpose) -> Walk:
    # A run is followed to its end, or is one pack: a part of each run would defeat prefetching.
    along_runs = extent.outer == 1 or extent.inner > LONG_LANES
    is_short = along_runs and purpose in (Purpose.MAP, Purpose.REDUCE) and extent.inner % 16 == 0
    lanes = _even_lanes(extent.inner, LANES if is_short else LONG_LANES)
    return Walk(extent, variant_for(plan, 0, "SOLO"), True, 1, 1, lanes, along_runs=along_runs)


def streams(plan: Plan, elements: int) -> bool:
    """Whether to write past the cache, given the size of an item."""
    return elements * plan.target.items_per_device >= STREAM_ELEMENTS


def choose(plan: Plan, extent: Extent, purpose: Purpose, by_columns: bool) -> Walk:
    walk = _columns(plan, extent) if by_columns else _planar(plan, extent, purpose)
    items = plan.target.items_per_device
    steps = {Purpose.ROWS: walk.steps, Purpose.PLANES: walk.steps, Purpose.POSITIONS: 1}.get(
        purpose, min(MAX_CHAIN, max(SLICE_STEPS, walk.strands * walk.steps * items // 16))
    )
    return walk.sliced(steps, streams=streams(plan, math.prod(extent)))
