"""Plans for formulas of broadcast operands. See native/kernels/elementwise.metal."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from ._geometry import broadcast
from ._geometry.choice import choose_walk, pack_width
from ._geometry.partials import launch_sums
from ._geometry.walk import Extent, Purpose
from ._runtime.plan import Buffer, Plan, stored_type
from ._runtime.target import Target, join_shards

_NEUTRAL_CONSTANTS = dict(primary_scale=1, secondary_scale=1, minimum=math.nan, maximum=math.nan)


class Operands(NamedTuple):
    """An absent one counts as 1."""

    first: Any = None
    second: Any = None
    weights: Any = None
    cotangent: Any = None


def _extent_for(shape: Sequence[int], full: Sequence[int]) -> Extent:
    """The walk that sums `full` towards `shape`: all the way, or over its two innermost blocks."""
    blocks = broadcast.axis_blocks(shape, full)
    sizes = [size for _, size in blocks]
    if blocks and blocks[0][0]:
        sizes.insert(0, 1)
    inner, channels, outer = [*sizes, 1, 1, 1][:3]
    return Extent(outer, channels, inner, math.prod(sizes[3:]))


def _launch(
    plan: Plan,
    formula: str,
    constants: Mapping[str, float],
    full: Sequence[int],
    operands: Operands,
    outputs: Sequence[tuple[str, Buffer]],
) -> None:
    """One pass for one or two outputs; those that are summed must have one shape."""
    size = math.prod(full)
    summed = [buffer for _, buffer in outputs if buffer.size != size]
    large = [b for b in [*operands, *(b for _, b in outputs)] if b is not None and b.size == size]
    extent = _extent_for(summed[0].shape, full) if summed else Extent(1, 1, size)
    walk = choose_walk(plan, extent, pack_width(large), Purpose.REDUCE if summed else Purpose.MAP)
    partials = {b: plan.scratch(f"{b.name}_partials", walk.partials_shape) for b in summed}

    options: dict[str, Any] = dict(formula=formula, planar=walk.planar)
    params = dict(options=options, walk=walk.params, constants={**_NEUTRAL_CONSTANTS, **constants})
    buffers = operands._asdict()
    for name, operand in operands._asdict().items():
        spread, params[name] = broadcast.describe(operand, full, walk.variant)
        options[name] = dict(type=stored_type(operand), spread=spread)
    for side, (quantity, buffer) in zip(("left", "right"), outputs, strict=False):
        options[side] = dict(
            quantity=quantity, type=stored_type(None if buffer in partials else buffer)
        )
        buffers[side] = partials.get(buffer, buffer)
    memory = walk.threadgroup_reals(1) if summed else 0
    plan.launch("elementwise", walk.grid, params, memory, **buffers)

    if summed and summed[0].size == extent.blocks * extent.channels:
        launch_sums(plan, [(partials[buffer], buffer) for buffer in summed])
        return
    for buffer in summed:
        # Broadcast axes remain further out: what is summed so far is a smaller array to sum.
        blocks = broadcast.axis_blocks(buffer.shape, full)
        outer = blocks[2 if blocks[0][0] else 3 :][::-1]
        rest = plan.scratch(f"{buffer.name}_rest", [*(n for _, n in outer), extent.channels])
        launch_sums(plan, [(partials[buffer], rest)])
        shape = (*(n if has else 1 for has, n in outer), extent.channels)
        launch_sum(plan, rest, buffer.view(shape))


def launch_formula(
    plan: Plan,
    formula: str,
    constants: Mapping[str, float],
    full: Sequence[int],
    operands: Operands,
    outputs: Sequence[tuple[str, Buffer]],
) -> None:
    """Writes each `Quantity` to its buffer, summed over the axes of `full` that it lacks."""
    pending = sorted(outputs, key=lambda output: output[1].size)
    while pending:
        first = pending.pop(0)
        fits = (first[1].shape, tuple(full))
        partner = next((output for output in pending if output[1].shape in fits), None)
        if partner is not None:
            pending.remove(partner)
        _launch(plan, formula, constants, full, operands, [first, partner] if partner else [first])


def launch_sum(plan: Plan, values: Buffer, total: Buffer, factor: Buffer | None = None) -> None:
    """Sums `values * factor` over the axes that `total` lacks."""
    operands = Operands(first=values, cotangent=factor)
    launch_formula(plan, "multiply", {}, values.shape, operands, [("value", total)])


@dataclasses.dataclass(frozen=True)
class Request:
    quantity: str
    shape: tuple[int, ...]
    dtype: Any


def spans_axis_0(shape: Sequence[int], full: Sequence[int]) -> bool:
    return len(shape) == len(full) > 0 and shape[0] == full[0] and full[0] != 1


def evaluate(
    target: Target,
    real: Any,
    formula: str,
    constants: Mapping[str, float],
    full: Sequence[int],
    operands: Operands,
    requests: Sequence[Request],
) -> list[jax.Array]:
    """One custom call for the requested quantities. Arrays have the rank of `full`, or rank 0."""
    split = Operands(*(x is not None and spans_axis_0(x.shape, full) for x in operands))
    joined = [spans_axis_0(request.shape, full) for request in requests]

    def run(piece_target: Target, pieces: Operands) -> Any:
        plan = Plan(piece_target, real)
        lead = [piece.shape[0] for piece, flag in zip(pieces, split, strict=True) if flag][:1]
        outputs = [
            plan.output(
                r.quantity,
                [*lead, *r.shape[1:]] if flag else r.shape,
                r.dtype if flag else sum_type(r),
            )
            for r, flag in zip(requests, joined, strict=True)
        ]
        buffers = Operands(*map(plan.input, Operands._fields, pieces))
        pairs = [(output.name, output) for output in outputs]
        launch_formula(plan, formula, constants, (*lead, *full[len(lead) :]), buffers, pairs)
        return plan.run(outputs)

    def sum_type(request: Request) -> Any:
        """A sum over shards is rounded once, at the end."""
        return request.dtype if target.is_one_piece(full) else real

    stacked = target.map_shards(run, operands, split)
    return [
        join_shards(pieces, flag).astype(request.dtype)
        for request, pieces, flag in zip(requests, stacked, joined, strict=True)
    ]
