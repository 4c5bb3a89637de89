"""Walks for a CPU, whose threadgroups are one thread with a long pack."""

import dataclasses
import math

from ..device import Setting, ceil_div
from .walk import MAX_CHAIN, Extent, Purpose, Walk

# Packs of about this many elements let loads, arithmetic and stores overlap.
SHORT_PACK = 128
# Longer packs amortise the fixed costs: summing the pack, and partial cache lines at its ends.
_LONG_PACK = 256
# The largest pack. A row that fits is read whole, as reading part of each row defeats prefetching.
LARGEST_PACK = 1024
# float32 elements in a cache line, and in the widest vector.
_LINE = 16
# A slice needs this many steps to be worth a threadgroup's set-up.
SLICE_STEPS = 128
# Work is cut into about this many threadgroups, for the cores to share.
THREADGROUPS = 16
# A step over positions loops over all the classes, so such a walk is cut into more threadgroups.
_POSITION_THREADGROUPS = 128
# Its slices still take up to this many steps, since a prefetch helps only within its own slice.
_POSITION_STEPS = 64
# Folding adds columns to set up, so it should leave at least this many rows.
_FEWEST_FOLDED_ROWS = 64
# A step costs as much as setting up this many columns.
_STEP_COST = 3
# Stores bypass the cache from this many elements on, as the output would not stay in it anyway.
_STREAM_ELEMENTS = 1 << 21


def line_of(pack_size: int) -> int:
    """Elements in a cache line. A GPU's pack is a quarter of one."""
    return 4 * pack_size


def even_pack(length: int, most: int, line: int = _LINE) -> int:
    """Cuts a length into nearly equal packs of whole cache lines."""
    return ceil_div(ceil_div(length, ceil_div(length, most)), line) * line


def _columns(setting: Setting, extent: Extent, line: int, may_fold: bool) -> Walk:
    row = extent.planes * extent.inner
    # If rows end within a cache line, this many folds balance the costs of steps and of set-up.
    balanced = math.isqrt(_STEP_COST * extent.outer // row) if row % line else 1
    most = max(1, min(LARGEST_PACK // row, max(balanced, extent.outer // _FEWEST_FOLDED_ROWS)))
    most = most if may_fold else 1
    # Whole cache lines matter most: a store that bypasses the cache is slow for part of one.
    folds = min(range(1, most + 1), key=lambda n: (n * row % line != 0, abs(n * row - SHORT_PACK)))
    elements = even_pack(folds * row, LARGEST_PACK, line)
    return Walk(extent, setting.variant(), False, 1, 1, elements, folds)


def _planar(setting: Setting, extent: Extent, purpose: Purpose, line: int) -> Walk:
    # Follow a run to its end unless it fits one pack. Reading part of each defeats prefetching.
    along_runs = extent.outer == 1 or extent.inner > _LONG_PACK
    is_short = along_runs and purpose in (Purpose.MAP, Purpose.REDUCE) and extent.inner % line == 0
    elements = even_pack(extent.inner, SHORT_PACK if is_short else _LONG_PACK, line)
    return Walk(extent, setting.variant(), True, 1, 1, elements, along_runs=along_runs)


def streams(setting: Setting, elements: int, run: int, line: int, in_order: bool) -> bool:
    """Whether stores should bypass the cache, given the sizes of an item and of its runs.

    If a run ends within a cache line, the rest of that line must be written next, in whole words.
    """
    has_whole_lines = run % line == 0 or (in_order and run % (line // _LINE) == 0)
    return has_whole_lines and elements * setting.items >= _STREAM_ELEMENTS


def choose(
    setting: Setting,
    extent: Extent,
    pack_size: int,
    purpose: Purpose,
    by_columns: bool,
    may_fold: bool,
) -> Walk:
    line = max(_LINE, line_of(pack_size))
    walk = (
        _columns(setting, extent, line, may_fold)
        if by_columns
        else _planar(setting, extent, purpose, line)
    )
    all_steps = walk.unsliced_threadgroups * walk.steps * setting.items
    steps = {
        Purpose.ROWS: walk.steps,
        Purpose.PLANES: walk.steps,
        Purpose.POSITIONS: min(_POSITION_STEPS, all_steps // _POSITION_THREADGROUPS),
    }.get(purpose, min(MAX_CHAIN, max(SLICE_STEPS, all_steps // THREADGROUPS)))
    run = walk.row if by_columns else extent.inner
    # If the whole launch is one run, only its last cache line can be partial.
    run = line if run == math.prod(extent) * setting.items else run
    in_order = walk.tiles == 1 if by_columns else walk.along_runs
    is_streamed = streams(setting, math.prod(extent), run, line, in_order)
    return dataclasses.replace(walk.sliced(steps), streams=is_streamed)
