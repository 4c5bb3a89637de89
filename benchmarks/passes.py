"""Counts a program's passes over memory on jax-mps, from the graph that MLX's compiler makes.

A pass is a read or a write of an array as large as the largest argument, whatever its type.
"""

import collections
import dataclasses
import io
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple
from unittest import mock

import jax
import mlx.core as mx
from jaxlib.mlir import ir

from jaxmps._backends.mps import Mps

from .mlx_program import MlxProgram, array_type, lowered_for_plugin
from .results import Row
from .workloads import Workload, forward_and_backward

# MLX prints its graph without shapes, so we tag the full-size arrays with two operations that
# nothing else uses.
_STORED, _BROADCAST = "Contiguous", "AsStrided"
_VIEWS = {"Broadcast", "ExpandDims", "Flatten", "Reshape", "Squeeze", "Transpose", "Unflatten"}
_SHRINKING = {"Sum", "Max", "Min", "And", "Or", "Depends"}
_SAMPLING = {"Gather", "GatherAxis", "Slice"}


class Count(NamedTuple):
    passes: int
    launches: int


class _Marked(MlxProgram):
    @property
    def full_size(self) -> int:
        return max(math.prod(shape) for shape, _ in self.argument_types)

    def stored(self, x: mx.array) -> mx.array:
        return mx.contiguous(x) if x.size >= self.full_size else x

    def broadcast(self, x: mx.array, shape: tuple[int, ...]) -> mx.array:
        fills = x.size < self.full_size <= math.prod(shape)
        return mx.broadcast_to(mx.as_strided(x) if fills else x, shape)

    def custom_call(self, op: ir.OpView, *args: mx.array) -> Sequence[mx.array]:
        """One launch, except that MLX's norm gradients also store and sum dgamma's terms."""
        types = [array_type(result) for result in op.results]
        if not op.attributes["call_target_name"].value.endswith("_bwd"):
            return self._launch(args, types)
        dx, terms = self._launch(args, types[:1] * 2)
        rows = [*range(dx.ndim - 1)]
        return [dx, terms.sum(rows), args[-1].sum(rows)][: len(types)]

    def _launch(
        self, args: Sequence[mx.array], types: Sequence[tuple[tuple[int, ...], mx.Dtype]]
    ) -> list[mx.array]:
        """Linux has no such kernels, so this only links their results to their operands."""
        blanks = [mx.broadcast_to(mx.zeros((), dtype), shape) for shape, dtype in types]
        results = mx.depends(blanks, [*args])
        return [self.stored(result) for result in results]


def compiled_graph(function: Callable[..., object], *args: object) -> str:
    program = _Marked(lowered_for_plugin(function, *args))
    arrays = [mx.zeros(*type_) for type_ in program.argument_types]
    mx.eval(arrays)
    text = io.StringIO()
    mx.export_to_dot(text, *mx.compile(lambda *x: program(*map(program.stored, x)))(*arrays))
    return text.getvalue()


def count(function: Callable[..., object], *args: object) -> Count:
    """The arguments may be `jax.ShapeDtypeStruct`s. Nothing is run."""
    graph = compiled_graph(function, *jax.eval_shape(lambda: args))
    inputs, outputs = collections.defaultdict(set), collections.defaultdict(set)
    for array, step in re.findall(r'"(\w+)" -> (\d+)', graph):
        inputs[step].add(array)
    for step, array in re.findall(r'(\d+) -> "(\w+)"', graph):
        outputs[step].add(array)

    stored, broadcast, made = set[str](), set[str](), set[str]()
    passes = launches = 0
    for step, name in re.findall(r'(\d+) \[label ="([^"]+)"', graph):
        reads, is_full = inputs[step] & stored, bool(inputs[step] & (stored | broadcast))
        if name == _STORED:
            passes += bool(inputs[step] & made)
            stored |= outputs[step]
        elif name == _BROADCAST or name in _VIEWS:
            if reads or is_full or name == _BROADCAST:
                (stored if reads else broadcast).update(outputs[step])
        else:
            launches += 1
            made |= outputs[step]
            passes += 0 if name in _SAMPLING else len(reads)
            if is_full and name not in _SHRINKING | _SAMPLING:
                passes += len(outputs[step])
                stored |= outputs[step]
    return Count(passes, launches)


def count_workload(workload: Workload, function: Callable[..., object]) -> Count:
    return count(forward_and_backward(function), *jax.eval_shape(workload.arrays))


def pass_row(workload: Workload) -> Row:
    """Each cell has the passes, with the launches in brackets, for one way to run the workload."""
    with mock.patch.object(Mps, "problem", lambda *_: None):
        kernels = count_workload(workload, dataclasses.replace(workload, backend="mps").with_jaxmps)
    counts = {
        "flax or optax": count_workload(workload, workload.with_xla),
        "reference": count_workload(workload, workload.with_jaxmps),
        "released plugin": count_workload(
            workload, dataclasses.replace(workload, backend=None).with_jaxmps
        ),
        "kernels": kernels,
    }
    return {"workload": workload.label} | {n: "{} ({})".format(*c) for n, c in counts.items()}
