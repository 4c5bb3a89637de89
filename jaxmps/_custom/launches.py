"""Adds a user's kernel, and the filling of its outputs, to a plan."""

import math
from collections.abc import Mapping, Sequence

from .._geometry.walk import ceil_div
from .._msl.variants import VARIANTS
from .._runtime.plan import Buffer, Grid, Plan
from .definition import Definition
from .loader import load_encoded
from .source import VARIANT, source_of

Size = tuple[int, ...]

# What one thread of an unknown kernel is taken to cost, in elements visited.
_COST_PER_THREAD = 16


def add_fill(plan: Plan, buffer: Buffer, value: bytes) -> None:
    size = buffer.size * buffer.dtype.itemsize
    if size == 0:
        return
    threads, words = (1, 8192) if plan.target.is_cpu else (256, 4)
    variant = VARIANTS["cpu" if plan.target.is_cpu else "simulator"][0]
    pattern = int.from_bytes(value * (8 // len(value)), "little")
    grid = Grid(variant, ceil_div(size, 8 * threads * words), threads, buffer.size)
    params = {"bytes": size, "pattern": pattern, "threads": threads, "words": words}
    plan.launch("fill", grid, params, buffer=buffer)


def _metadata(name: str, shape: Sequence[int]) -> dict[str, object]:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return {f"{name}_shape": shape, f"{name}_strides": strides, f"{name}_ndim": len(shape)}


def add_launch(
    plan: Plan, definition: Definition, buffers: Mapping[str, Buffer], grid: Size, group: Size
) -> None:
    """`grid` counts threads, and `group` is within it."""
    backend = plan.target.backend
    source = source_of(definition.encoded)
    load_encoded(backend, definition.encoded)
    groups = [ceil_div(threads, size) for threads, size in zip(grid, group, strict=True)]
    known = {k: v for name, b in buffers.items() for k, v in _metadata(name, b.shape).items()}
    params = {field.name: known[field.name] for field in source.metadata}
    params |= {"options": dict(zip("xyz", group, strict=True)), "grid": grid, "groups": groups}
    threads = math.prod(group)
    if backend == "cuda":
        threads = ceil_div(threads, 32) * 32  # native/compat/user/cuda.h counts on whole warps
    cost = max(_COST_PER_THREAD * math.prod(grid), sum(b.size for b in buffers.values()))
    additions = ["grid", *map(str, (*grid, *group)), "definition", definition.encoded]
    additions += ["fast_math"] * (definition.math_mode == "fast")
    additions += ["order_dependent"] * source.is_order_dependent
    geometry = Grid(VARIANT, math.prod(groups), threads, cost)
    plan.launch_from(source, source.name, geometry, params, buffers, additions=additions)
