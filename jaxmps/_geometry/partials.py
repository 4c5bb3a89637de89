"""Shapes the launches that finish partial results. See native/kernels/partials.h."""

import math
from typing import Any

from .._msl.translate import MAX_THREADS
from .._runtime.plan import Buffer, Grid, Plan, stored_type
from . import cpu
from .walk import ceil_div, power_of_two_above, variant_for


def gather(plan: Plan, shape: tuple[int, ...], group_size: int = 1) -> tuple[Grid, dict[str, Any]]:
    """The grid and `Partials` struct for one output per `group_size` channels.

    `shape` is (blocks, rows, channels, columns per channel).
    """
    blocks, rows, channels, columns = shape
    outputs, width = channels // group_size, columns * group_size
    if plan.target.is_cpu:
        team_size = teams = 1
        lanes = min(outputs, cpu.LANES)
    else:
        lanes = 1
        team_size = min(MAX_THREADS, power_of_two_above(ceil_div(rows * width, 4)))
        teams = min(MAX_THREADS // team_size, power_of_two_above(blocks * outputs))
    variant = variant_for(plan, 1, "INTERLEAVED")
    groups = ceil_div(blocks * ceil_div(outputs, lanes), teams)
    # A partial result costs a CPU as much as several elements.
    grid = Grid(variant, groups, teams * team_size, 4 * math.prod(shape))
    params = dict(
        size=math.prod(shape),
        blocks=blocks,
        outputs=outputs,
        rows=rows,
        width=width,
        teams=teams,
        team_size=team_size,
        lanes=lanes,
    )
    return grid, params


def launch_sums(plan: Plan, pairs: list[tuple[Buffer, Buffer]]) -> None:
    """Sums one or two arrays of partial results, of one shape, each into its output."""
    (first_partials, first), (second_partials, second) = [*pairs, (None, None)][:2]
    assert first_partials is not None
    grid, partials = gather(plan, first_partials.shape)
    options = dict(first_type=stored_type(first), second_type=stored_type(second))
    plan.launch(
        "sum_partials",
        grid,
        dict(options=options, partials=partials),
        2 * grid.threads,
        first_partials=first_partials,
        second_partials=second_partials,
        first=first,
        second=second,
    )
