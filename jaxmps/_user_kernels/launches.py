"""Adds a user's kernel to a plan."""

import math
from collections.abc import Mapping, Sequence

from .._msl.params import Value
from .._plan.builder import PlanBuilder
from .._plan.geometry.user_kernels import user_grid
from .._plan.plan import Buffer, UserKernel
from .definition import Definition
from .source import VARIANT, source_of

Size = tuple[int, ...]


def _metadata(name: str, shape: Sequence[int]) -> dict[str, Value]:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return {f"{name}_shape": shape, f"{name}_strides": strides, f"{name}_ndim": len(shape)}


def add_launch(
    plan: PlanBuilder,
    definition: Definition,
    buffers: Mapping[str, Buffer],
    grid: Size,
    threadgroup: Size,
) -> None:
    """`grid` counts threads, and `threadgroup` is within it."""
    source = source_of(definition.encoded)
    elements = sum(buffer.size for buffer in buffers.values())
    flat_grid, threadgroups = user_grid(VARIANT, grid, threadgroup, elements)
    known = {k: v for name, b in buffers.items() for k, v in _metadata(name, b.shape).items()}
    params = {field.name: known[field.name] for field in source.metadata}
    params |= dict(
        options=dict(zip("xyz", threadgroup, strict=True)), grid=grid, groups=threadgroups
    )
    fast_math = definition.math_mode == "fast"
    user = UserKernel(grid, threadgroup, definition.encoded, fast_math, source.is_order_dependent)
    plan.launch_from(source, source.name, flat_grid, params, buffers, user_kernel=user)
