"""Walks for a CPU, whose threadgroups are one thread with a long pack."""

import dataclasses
import math

from ..device import Setting, ceil_div
from .walk import MAX_CHAIN, Extent, Purpose, Walk

# A short pack lets loads, arithmetic and stores overlap.
SHORT_PACK = 128
# A longer one spreads the fixed costs of a pack: summing it, and part cache lines at its ends.
_LONG_PACK = 256
# A row is read whole if it can be: a part of each row defeats the processor's prefetching.
_ROW_PACK = 1024
# float32 elements in a cache line, and in the widest vector.
_LINE = 16
# Steps that repay a threadgroup's set-up.
SLICE_STEPS = 128
# A reduction is cut into about this many threadgroups, to share among the cores.
THREADGROUPS = 16
# The next threadgroup takes another image, so only a slice's own steps profit from its prefetches.
_POSITION_STEPS = 64
# A step over positions is long, so these are shared finely among the cores.
_POSITION_THREADGROUPS = 128
# Joining rows must leave at least this many, since it multiplies the set-up.
_FEWEST_FOLDED_ROWS = 64
# A step costs as much as setting up this many columns.
_STEP_COST = 3
# From this many elements on, an output would not be in cache for its reader anyway.
_STREAM_ELEMENTS = 1 << 21


def line_of(pack_size: int) -> int:
    """Elements in a cache line. A GPU's pack is a quarter of one."""
    return 4 * pack_size


def even_pack(length: int, most: int, line: int = _LINE) -> int:
    """Cuts a length into nearly equal packs of whole lines."""
    return ceil_div(ceil_div(length, ceil_div(length, most)), line) * line


def _columns(setting: Setting, extent: Extent, line: int) -> Walk:
    row = extent.planes * extent.inner
    # For a few rows with part lines, this balances the cost of the steps against the set-up's.
    balanced = math.isqrt(_STEP_COST * extent.outer // row) if row % line else 1
    most = max(1, min(_ROW_PACK // row, max(balanced, extent.outer // _FEWEST_FOLDED_ROWS)))
    # Whole cache lines matter most: streaming part of one is slow.
    folds = min(range(1, most + 1), key=lambda n: (n * row % line != 0, abs(n * row - SHORT_PACK)))
    elements = even_pack(folds * row, _ROW_PACK, line)
    return Walk(extent, setting.variant(), False, 1, 1, elements, folds)


def _planar(setting: Setting, extent: Extent, purpose: Purpose, line: int) -> Walk:
    # A run is followed to its end, or is one pack: a part of each run would defeat prefetching.
    along_runs = extent.outer == 1 or extent.inner > _LONG_PACK
    is_short = along_runs and purpose in (Purpose.MAP, Purpose.REDUCE) and extent.inner % line == 0
    elements = even_pack(extent.inner, SHORT_PACK if is_short else _LONG_PACK, line)
    return Walk(extent, setting.variant(), True, 1, 1, elements, along_runs=along_runs)


def streams(setting: Setting, elements: int, run: int, line: int, in_order: bool) -> bool:
    """Whether to write past the cache, given the size of an item and of the runs that are written.

    The parts of a line must then come one right after the other, in whole words.
    """
    has_whole_lines = run % line == 0 or (in_order and run % (line // _LINE) == 0)
    return has_whole_lines and elements * setting.items >= _STREAM_ELEMENTS


def choose(
    setting: Setting, extent: Extent, pack_size: int, purpose: Purpose, by_columns: bool
) -> Walk:
    line = max(_LINE, line_of(pack_size))
    walk = (
        _columns(setting, extent, line) if by_columns else _planar(setting, extent, purpose, line)
    )
    all_steps = walk.unsliced_threadgroups * walk.steps * setting.items
    steps = {
        Purpose.ROWS: walk.steps,
        Purpose.PLANES: walk.steps,
        Purpose.POSITIONS: min(_POSITION_STEPS, all_steps // _POSITION_THREADGROUPS),
    }.get(purpose, min(MAX_CHAIN, max(SLICE_STEPS, all_steps // THREADGROUPS)))
    run = walk.row if by_columns else extent.inner
    # A single run has only one end.
    run = line if run == math.prod(extent) * setting.items else run
    in_order = walk.tiles == 1 if by_columns else walk.along_runs
    is_streamed = streams(setting, math.prod(extent), run, line, in_order)
    return dataclasses.replace(walk.sliced(steps), streams=is_streamed)
