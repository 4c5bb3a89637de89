"""Launches that many operations use: summing partial results, and filling a buffer."""

import math
from collections.abc import Sequence

from .._msl.params import Fields
from .._msl.variants import Layout
from .builder import PlanBuilder, dtype_option
from .device import Setting, ceil_div, power_of_two_above
from .geometry import cpu
from .plan import Buffer, Grid

# A GPU's team gets one thread for this many partial results.
_PARTIALS_PER_THREAD = 4
# A partial result takes a CPU as long as this many elements of an array.
_COST = 4
# float32 elements in a sector, the smallest unit of memory that a GPU fetches.
_SECTOR_ELEMENTS = 8
# Each thread of a fill writes this many words of eight bytes.
_WORDS_ON_CPU = 8192
_WORDS_ON_GPU = 4


def gather(
    setting: Setting, shape: tuple[int, ...], group_size: int = 1, reads_whole_sectors: bool = False
) -> tuple[Grid, Fields]:
    """The grid and `Partials` struct to merge partial results, for each `group_size` planes.

    `shape` is (blocks, rows, planes, columns per plane). With `reads_whole_sectors`, a GPU uses
    more and smaller teams so that its reads coalesce, which is faster for many partial results.
    """
    blocks, rows, planes, plane_columns = shape
    outputs, columns = planes // group_size, plane_columns * group_size
    if setting.device.is_cpu:
        team_size = teams = 1
        team_outputs = min(outputs, cpu.SHORT_PACK)
    else:
        team_outputs = 1
        wanted = power_of_two_above(ceil_div(rows * columns, _PARTIALS_PER_THREAD))
        team_size = min(setting.threads // (_SECTOR_ELEMENTS if reads_whole_sectors else 1), wanted)
        teams = min(setting.threads // team_size, power_of_two_above(blocks * outputs))
    threadgroups = ceil_div(blocks * ceil_div(outputs, team_outputs), teams)
    grid = Grid(setting.variant(), threadgroups, teams * team_size, _COST * math.prod(shape))
    params = dict(
        size=math.prod(shape),
        blocks=blocks,
        outputs=outputs,
        rows=rows,
        columns=columns,
        teams=teams,
        team_size=team_size,
        team_outputs=team_outputs,
    )
    return grid, params


def add_fill(plan: PlanBuilder, buffer: Buffer, value: bytes) -> None:
    if buffer.size == 0:
        return
    setting = plan.setting
    words = _WORDS_ON_CPU if setting.device.is_cpu else _WORDS_ON_GPU
    threadgroups = ceil_div(buffer.nbytes, 8 * setting.threads * words)
    grid = Grid(setting.variant(8, Layout.ALIGNED), threadgroups, setting.threads, buffer.size)
    pattern = int.from_bytes(value * (8 // len(value)), "little")
    params = dict(bytes=buffer.nbytes, pattern=pattern, threads=setting.threads, words=words)
    plan.launch("fill", grid, params, {"buffer": buffer})


def launch_sums(
    plan: PlanBuilder, pairs: Sequence[tuple[Buffer, Buffer]], reads_whole_sectors: bool = False
) -> None:
    """Sums one or two arrays of partial results, of one shape, each into its output."""
    first_partials, first = pairs[0]
    second_partials, second = pairs[1] if len(pairs) > 1 else (None, None)
    grid, partials = gather(plan.setting, first_partials.shape, 1, reads_whole_sectors)
    options = dict(first_dtype=dtype_option(first), second_dtype=dtype_option(second))
    buffers = dict(
        first_partials=first_partials, second_partials=second_partials, first=first, second=second
    )
    params = dict(options=options, partials=partials)
    plan.launch("sum_partials", grid, params, buffers, 2 * grid.threads)
