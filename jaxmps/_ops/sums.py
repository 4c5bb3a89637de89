"""The launch that finishes sums from their partial results. See native/kernels/lib/sum.metal."""

from collections.abc import Sequence

from .._plan.builder import PlanBuilder, dtype_option
from .._plan.geometry.partials import gather
from .._plan.plan import Buffer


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
