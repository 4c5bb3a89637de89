"""Walks for a GPU, and for the simulator. The numbers were tuned on an H100."""

import math

from .._msl.translate import MAX_THREADS
from .._msl.variants import Variant
from .._runtime.plan import Plan
from .walk import (
    MAX_CHAIN,
    Extent,
    Purpose,
    Walk,
    ceil_div,
    power_of_two_above,
    power_of_two_below,
    variant_for,
)

# Threadgroups that are resident at once. A reduction uses no more, so it has no straggling wave.
COLUMN_GROUPS = 396
PLANAR_GROUPS = 528
# A large threadgroup means fewer planes in flight, so that they stay in cache. Metal may refuse it.
PLANE_THREADS = 1024
TEAM_STEPS = 4
MAP_STEPS = 4
# Threads side by side in a row; fewer where each column leaves a partial result.
MAP_ACROSS = 32
REDUCE_ACROSS = 16


def _variant(plan: Plan, width: int, length: int) -> Variant:
    if width == 1:
        return variant_for(plan, 1, "INTERLEAVED")
    if length % 4 == 0:
        return variant_for(plan, width if length % width == 0 else 4, "ALIGNED")
    return variant_for(plan, 8, "INTERLEAVED")


def _columns(plan: Plan, extent: Extent, width: int, purpose: Purpose) -> Walk:
    period = extent.channels * extent.inner
    variant = _variant(plan, width, extent.outer * period)
    if variant.layout == "ALIGNED":
        folds = variant.width // math.gcd(period, variant.width)
        packs = folds * period // variant.width
        widest = REDUCE_ACROSS if purpose is Purpose.REDUCE else MAP_ACROSS
        whole_lines = [n for n in range(8, widest + 1, 8) if packs % n == 0]
        across = max(whole_lines, default=ceil_div(packs, ceil_div(packs, 2 * widest)))
    else:
        folds = max(1, min(32 * variant.width // period, extent.outer))
        packs = ceil_div(folds * period, variant.width)
        across = min(32, packs)
    rows = ceil_div(extent.outer, folds)
    threads = MAX_THREADS
    if purpose is Purpose.REDUCE:
        # Each lane posts four numbers to threadgroup memory.
        posted = 4 * variant.width * plan.real.itemsize
        threads = min(threads, plan.target.threadgroup_bytes // posted)
    down = max(1, min(threads // across, ceil_div(rows, TEAM_STEPS)))
    # With few rows, spend the threads on columns.
    across *= max(1, min(threads // (across * down), packs // across))
    return Walk(extent, variant, False, across, down, variant.width, folds)


def _planar(plan: Plan, extent: Extent, width: int, purpose: Purpose) -> Walk:
    variant = _variant(plan, width, extent.inner)
    packs = ceil_div(extent.inner, variant.width)
    is_wide = purpose is Purpose.PLANES and plan.target.backend != "metal"
    across = min(PLANE_THREADS if is_wide else MAX_THREADS, power_of_two_above(packs))
    along_runs = extent.outer == 1 or packs >= extent.outer * MAX_THREADS
    # However small a team, it reads whole cache lines.
    fewest = min(across, 8 if variant.layout == "ALIGNED" else 32)
    if not along_runs:
        # A thread beyond the end of a run would be idle in every step.
        while across > fewest and -packs % across > packs / 16:
            across //= 2
    elif purpose is not Purpose.POSITIONS:
        across = max(fewest, min(across, power_of_two_below(packs // TEAM_STEPS)))
    down = min(max(1, MAX_THREADS // across), power_of_two_above(extent.channels))
    return Walk(extent, variant, True, across, down, variant.width, along_runs=along_runs)


def choose(plan: Plan, extent: Extent, width: int, purpose: Purpose, by_columns: bool) -> Walk:
    walk = (_columns if by_columns else _planar)(plan, extent, width, purpose)
    items = plan.target.items_per_device
    work = walk.strands * walk.steps * items
    if purpose is Purpose.REDUCE:
        slices = max(1, (PLANAR_GROUPS if walk.planar else COLUMN_GROUPS) // (walk.strands * items))
        # A short array is spread thinly over the processor; a long one leaves fewer partials.
        fewest = min(16, max(TEAM_STEPS, work // 256))
        steps = min(MAX_CHAIN, max(fewest, ceil_div(walk.steps, slices)))
        return walk.sliced(steps, interleaved=True)
    if purpose is Purpose.MAP:
        steps = min(MAP_STEPS, max(2, work // 1024))
        return walk.sliced(steps, reversed=True)
    if purpose is Purpose.POSITIONS:
        return walk.sliced(min(MAP_STEPS, work // 2048))
    return walk.sliced(walk.steps)
