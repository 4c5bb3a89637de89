"""Walks for a GPU. The numbers were tuned on an H100."""

import dataclasses

from ..._msl.variants import Layout, Variant
from ..device import Setting, ceil_div, folds_for, power_of_two_above, power_of_two_below
from .walk import MAX_CHAIN, Extent, Purpose, Walk

# A wave is as many threadgroups as run at once. Most reductions launch one, so that no last few
# threadgroups run alone. A column walk needs more registers, so its wave is only this fraction.
_COLUMN_RESIDENCY = 0.75
# Threads are added to a team only while each still gets this many steps.
_TEAM_STEPS = 4
# The most steps in a slice of a launch that reduces nothing.
_MAP_STEPS = 4
# Planes without wide loads are faster in shorter slices: this many steps, or in a reduction this
# many waves. But a single run of up to `_UNSLICED_STEPS` is not worth a second slice's set-up.
_UNALIGNED_MAP_STEPS = 2
_UNALIGNED_WAVES = 4
_UNSLICED_STEPS = 8
# The most threads side by side in a row. A reduction has fewer: each column leaves a partial sum.
_MAP_ACROSS = 32
_REDUCE_ACROSS = 16
# How many threads side by side it takes to read whole cache lines.
_LINE_THREADS = {Layout.ALIGNED: 8, Layout.STRIDED: 32}
# Slices get more steps only once there are this many threadgroups to keep the GPU busy.
_ENOUGH_THREADGROUPS = {Purpose.REDUCE: 256, Purpose.MAP: 1024, Purpose.POSITIONS: 2048}
# A slice of a reduction takes this many steps if there are enough, to leave fewer partial results.
_REDUCE_STEPS = 16
# The fields of the kernels' `Moments`, the largest value that a walk's threads exchange.
_MOMENTS = 4


def variant_for(setting: Setting, pack_size: int, length: int) -> Variant:
    if pack_size == 1:
        return setting.variant(1, Layout.STRIDED)
    if length % 4 == 0:
        return setting.variant(pack_size if length % pack_size == 0 else 4, Layout.ALIGNED)
    return setting.variant(8, Layout.STRIDED)


def _columns(
    setting: Setting, extent: Extent, pack_size: int, purpose: Purpose, may_fold: bool
) -> Walk:
    row = extent.planes * extent.inner
    foldable_rows = extent.outer if may_fold else 1
    variant = variant_for(setting, pack_size, foldable_rows * row)
    line = _LINE_THREADS[variant.layout]
    if variant.layout is Layout.ALIGNED:
        folds = folds_for(row, variant.pack_size)
        packs = folds * row // variant.pack_size
        most = _REDUCE_ACROSS if purpose is Purpose.REDUCE else _MAP_ACROSS
        whole_lines = [n for n in range(line, most + 1, line) if packs % n == 0]
        across = max(whole_lines, default=ceil_div(packs, ceil_div(packs, 2 * most)))
    else:
        folds = max(1, min(line * variant.pack_size // row, foldable_rows))
        packs = ceil_div(folds * row, variant.pack_size)
        across = min(line, packs)
    threads = setting.threads
    if purpose is Purpose.REDUCE:
        threads = min(threads, setting.threads_with(_MOMENTS * variant.pack_size))
    down = max(1, min(threads // across, ceil_div(ceil_div(extent.outer, folds), _TEAM_STEPS)))
    # With few rows, spend the threads on columns.
    across *= max(1, min(threads // (across * down), packs // across))
    return Walk(extent, variant, False, across, down, variant.pack_size, folds)


def _planar(setting: Setting, extent: Extent, pack_size: int, purpose: Purpose) -> Walk:
    variant = variant_for(setting, pack_size, extent.inner)
    packs = ceil_div(extent.inner, variant.pack_size)
    # Larger threadgroups mean fewer planes in flight, so that they stay in cache for a second read.
    most = setting.threads_with(_MOMENTS) if purpose is Purpose.PLANES else setting.threads
    across = min(most, power_of_two_above(packs))
    along_runs = extent.outer == 1 or packs >= extent.outer * setting.threads
    fewest = min(across, _LINE_THREADS[variant.layout])
    if not along_runs:
        # A thread beyond the end of a run is idle in every step. Let that be a sixteenth at most.
        while across > fewest and -packs % across > packs / 16:
            across //= 2
    elif purpose is not Purpose.POSITIONS:
        across = max(fewest, min(across, power_of_two_below(packs // _TEAM_STEPS)))
    down = min(max(1, setting.threads // across), power_of_two_above(extent.planes))
    return Walk(extent, variant, True, across, down, variant.pack_size, along_runs=along_runs)


def choose(
    setting: Setting,
    extent: Extent,
    pack_size: int,
    purpose: Purpose,
    by_columns: bool,
    may_fold: bool,
) -> Walk:
    given = setting, extent, pack_size, purpose
    walk = _columns(*given, may_fold) if by_columns else _planar(*given)
    if purpose in (Purpose.ROWS, Purpose.PLANES):
        return walk.sliced(walk.steps)
    threadgroups = walk.unsliced_threadgroups * setting.items
    affordable = threadgroups * walk.steps // _ENOUGH_THREADGROUPS[purpose]
    if purpose is Purpose.POSITIONS:
        return walk.sliced(min(_MAP_STEPS, affordable))
    is_unaligned = walk.planar and extent.planes > 1 and walk.variant.layout is Layout.STRIDED
    if purpose is Purpose.MAP:
        most = _UNALIGNED_MAP_STEPS if is_unaligned else _MAP_STEPS
        if is_unaligned and extent.outer == 1 and walk.steps <= _UNSLICED_STEPS:
            most = walk.steps
        return dataclasses.replace(walk.sliced(min(most, max(2, affordable))), reversed=True)
    planar_waves = _UNALIGNED_WAVES if is_unaligned else 1
    waves = planar_waves if walk.planar else _COLUMN_RESIDENCY
    slices = max(1, int(setting.device.resident_threadgroups * waves) // threadgroups)
    fewest = min(_REDUCE_STEPS, max(_TEAM_STEPS, affordable))
    steps = min(MAX_CHAIN, max(fewest, ceil_div(walk.steps, slices)))
    return dataclasses.replace(walk.sliced(steps), slices_alternate=True)
