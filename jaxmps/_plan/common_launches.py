"""The launch that finishes sums from their partial results. See native/kernels/lib/sum.metal."""

import math
from collections.abc import Sequence

from .._msl.params import Fields
from .._msl.variants import Layout
from .builder import PlanBuilder, dtype_option
from .device import Setting, ceil_div, power_of_two_above
from .geometry import cpu
from .plan import Buffer, Grid

_PARTIALS_PER_THREAD = 4
# A partial result costs a CPU as much as this many elements.
_COST = 4
# In the least that a GPU fetches.
_SECTOR_ELEMENTS = 8


def gather(
    setting: Setting, shape: tuple[int, ...], group_size: int = 1, reads_whole_sectors: bool = False
) -> tuple[Grid, Fields]:
    """The grid and `Partials` struct for one output per `group_size` planes.

    `shape` is (blocks, rows, planes, columns per plane). With `reads_whole_sectors` a GPU's
    teams are smaller and more stand side by side, which pays where the partial results are many.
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


# Words of eight bytes that each thread fills.
_WORDS_ON_CPU = 8192
_WORDS_ON_GPU = 4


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
