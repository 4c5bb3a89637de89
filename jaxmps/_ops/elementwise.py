"""Launches elementwise formulas, whose operands may broadcast. See native/kernels/elementwise/."""

import math
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from .._jax.call import Call
from .._jax.operation import Target
from .._jax.pieces import Pieces, up_to_last_cut
from .._msl.params import Value
from .._plan.builder import PlanBuilder, dtype_option, launch_sums
from .._plan.geometry.choice import choose_walk, pack_size_for
from .._plan.geometry.walk import Extent, Purpose, axis_blocks, describe_broadcast, summing_extent
from .._plan.plan import Buffer

_NEUTRAL_CONSTANTS = dict(primary_scale=1, secondary_scale=1, minimum=math.nan, maximum=math.nan)

_T = TypeVar("_T")


class Operands(NamedTuple, Generic[_T]):
    """The kernel reads an absent operand as 1."""

    first: _T | None = None
    second: _T | None = None
    weights: _T | None = None
    cotangent: _T | None = None


class ElementwiseFormula(NamedTuple):
    name: str  # in formulas.h
    constants: Mapping[str, float]


class Result(NamedTuple):
    """A `Quantity` of elementwise.metal, summed over the axes that its shape lacks."""

    quantity: str
    shape: tuple[int, ...]
    dtype: np.dtype


def _launch(
    plan: PlanBuilder,
    formula: ElementwiseFormula,
    full: Sequence[int],
    operands: Operands[Buffer],
    outputs: Sequence[tuple[str, Buffer]],
) -> None:
    """Writes one or two outputs in one pass over memory. Summed outputs must have one shape."""
    size = math.prod(full)
    summed = [buffer for _, buffer in outputs if buffer.size != size]
    large = [b for b in [*operands, *(b for _, b in outputs)] if b is not None and b.size == size]
    extent = summing_extent(summed[0].shape, full) if summed else Extent(1, 1, size)
    purpose = Purpose.REDUCE if summed else Purpose.MAP
    walk = choose_walk(plan.setting, extent, pack_size_for(large), purpose)
    partials = {b: plan.scratch(f"{b.name}_partials", walk.partials_shape) for b in summed}

    options: dict[str, Value] = dict(formula=formula.name, planar=walk.planar)
    constants = {**_NEUTRAL_CONSTANTS, **formula.constants}
    params: dict[str, Value] = dict(options=options, walk=walk.params, constants=constants)
    buffers = operands._asdict()
    for name, operand in operands._asdict().items():
        broadcast_kind, params[name] = describe_broadcast(operand, full, walk.variant)
        options[name] = dict(dtype=dtype_option(operand), broadcast_kind=broadcast_kind)
    for side, (quantity, buffer) in zip(("left", "right"), outputs, strict=False):
        dtype = dtype_option(None if buffer in partials else buffer)
        options[side] = dict(quantity=quantity, dtype=dtype)
        buffers[side] = partials.get(buffer, buffer)
    memory = walk.threadgroup_reals(1) if summed else 0
    plan.launch("elementwise", walk.grid, params, buffers, memory)

    if summed and summed[0].size == extent.blocks * extent.planes:
        launch_sums(plan, [(partials[buffer], buffer) for buffer in summed])
        return
    for buffer in summed:
        # The walk summed only the inner broadcast axes, so sum its smaller result over the rest.
        blocks = axis_blocks(buffer.shape, full)
        outer = blocks[2 if blocks[0][0] else 3 :][::-1]
        rest = plan.scratch(f"{buffer.name}_rest", [*(n for _, n in outer), extent.planes])
        launch_sums(plan, [(partials[buffer], rest)])
        shape = (*(n if has else 1 for has, n in outer), extent.planes)
        launch_sum(plan, rest, buffer.view(shape))


def launch_formula(
    plan: PlanBuilder,
    formula: ElementwiseFormula,
    full: Sequence[int],
    operands: Operands[Buffer],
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
        _launch(plan, formula, full, operands, [first, partner] if partner else [first])


def launch_sum(
    plan: PlanBuilder, values: Buffer, total: Buffer, factor: Buffer | None = None
) -> None:
    """Sums `values * factor` over the axes that `total` lacks."""
    operands = Operands(first=values, cotangent=factor)
    launch_formula(
        plan, ElementwiseFormula("multiply", {}), values.shape, operands, [("value", total)]
    )


def evaluate(
    target: Target,
    real: np.dtype,
    formula: ElementwiseFormula,
    full: tuple[int, ...],
    operands: Operands[jax.Array],
    results: Mapping[str, Result],
    may_copy: bool,
) -> dict[str, jax.Array]:
    """Computes the named results in one custom call. Arrays have the rank of `full`, or rank 0.

    With `may_copy`, arrays are copied if that lets axes other than the first stay sharded.
    """
    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results.values()]
    counts = up_to_last_cut(map(target.piece_count, full))
    pieces = Pieces.of(target, full, counts, (operands, types))
    if pieces.is_copied and not may_copy:
        pieces = Pieces.along_axis_0(target, full)

    def run(piece_target: Target, operands: Operands[jax.Array]) -> dict[str, jax.Array]:
        call, outputs = Call(piece_target, real), {}
        for name, (quantity, shape, dtype) in results.items():
            if pieces.are_summed(shape):
                dtype = real  # so that the sum is rounded once, at the end
            outputs[name] = call.output(quantity, pieces.piece_shape(shape), dtype)
        buffers = Operands(**call.operands(operands._asdict()))
        pairs = [(results[name].quantity, output) for name, output in outputs.items()]
        launch_formula(call, formula, pieces.piece_shape(full), buffers, pairs)
        return call.run(outputs)

    return {
        name: pieces.join(stacked, results[name].shape).astype(results[name].dtype)
        for name, stacked in pieces.map(run, operands).items()
    }
