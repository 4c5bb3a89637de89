"""Seeded random shapes, over every operation, layout and type."""

import dataclasses
import itertools
import math
import random

import jax.numpy as jnp

from .workloads import ARITHMETIC, IMAGE_NORMS, OTHER_LOSSES, ROW_NORMS, Workload

COUNT = 120
# The sweep takes these families in turn, so each is drawn equally often.
_FAMILIES = [
    ["batch norm"],
    ["instance norm"],
    ["group norm"],
    ["cross entropy"],
    OTHER_LOSSES,
    [*ROW_NORMS],
    ["batch norm", "frozen batch norm"],
    ["instance norm", "group norm"],
    ["cross entropy", "soft cross entropy"],
    ARITHMETIC,
]
_DTYPES = {"bfloat16": 4, "float32": 4, "float16": 1, "float64": 1}
_FEWEST_BYTES = 16 << 20


class _Draws(random.Random):
    def between(self, least: float, most: float) -> int:
        """Draws from a log-uniform distribution."""
        return round(math.exp(self.uniform(math.log(least), math.log(max(least, most)))))

    def size(self, least: int, most: float) -> int:
        """Draws a round size such as 768, a round size plus one, or an arbitrary size."""
        size = self.between(least, most)
        unit = 1 << max(0, size.bit_length() - 2)
        return max(least, self.choice([size // unit * unit] * 2 + [size // unit * unit + 1, size]))

    def image(self, channels: int, elements: int) -> tuple[tuple[int, ...], int]:
        """A shape and its channel axis."""
        if self.random() < 0.1:
            return (math.ceil(elements / channels), channels), -1
        side = self.size(2, min(512, math.sqrt(elements / channels)))
        batch = math.ceil(elements / (channels * side * side))
        if self.random() < 0.6:
            return (batch, side, side, channels), -1
        return (batch, channels, side, side), 1

    def rows(self, least: int, most: int, elements: int) -> tuple[int, int]:
        width = self.size(least, most)
        return math.ceil(elements / width), width


def _draw(draws: _Draws, operation: str, most_bytes: int) -> Workload:
    (dtype,) = draws.choices([*_DTYPES], [*_DTYPES.values()])
    elements = draws.between(_FEWEST_BYTES, most_bytes) // jnp.dtype(dtype).itemsize
    if operation in IMAGE_NORMS:
        groups = draws.choice([1, 8, 32, 32]) if operation == "group norm" else 1
        shape, axis = draws.image(groups * draws.size(2, 2048 / groups), elements)
        if operation == "instance norm" and len(shape) == 2:
            return _draw(draws, operation, most_bytes)
        return Workload(operation, shape, dtype, axis, groups=groups)
    if operation in ROW_NORMS:
        return Workload(operation, draws.rows(8, 1 << 16, elements), dtype)
    if operation.endswith("cross entropy") and draws.random() < 0.2:
        shape, axis = draws.image(draws.size(2, 256), elements)
        return Workload(operation, shape, dtype, axis)
    if operation.endswith("cross entropy"):
        return Workload(operation, draws.rows(2, draws.choice([1 << 11, 1 << 21]), elements), dtype)
    workload = Workload(operation, draws.rows(2, 1 << 14, elements), dtype)
    if operation in ARITHMETIC:
        rows, width = workload.shape
        other = draws.choice([(rows, width), (1, width), (rows, 1), (1, 1)])
        workload = dataclasses.replace(workload, secondary_shape=other)
    return dataclasses.replace(workload, is_mapped=draws.random() < 0.25)


def sweep(gpu: bool, seed: int) -> list[Workload]:
    draws, most_bytes = _Draws(seed), (512 if gpu else 48) << 20
    turns = [itertools.cycle(family) for family in _FAMILIES]
    operations = map(next, itertools.islice(itertools.cycle(turns), COUNT))
    return [_draw(draws, operation, most_bytes) for operation in operations]
