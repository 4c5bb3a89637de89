"""Counts a program's passes over memory on jax-mps, from the graph that MLX's compiler makes.

A pass is a read or a write of an array as large as the largest argument, whatever its type.
"""

import collections
import contextlib
import dataclasses
import io
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from unittest import mock

import jax
import mlx.core as mx
from jaxlib.mlir import ir

import jaxmps
from jaxmps._backends import choice
from jaxmps._backends.mps import Mps

from .blocks import DROPPED, GATED, Activated, BranchNorm
from .mlx_program import array_type
from .plugin_rewrites import FusingProgram, PatchedLayerNorm
from .results import Row
from .workloads import ROW_NORMS, Workload, forward_and_backward

# MLX prints its graph without shapes, so we tag the full-size arrays with two operations that
# nothing else uses.
_STORED, _BROADCAST = "Contiguous", "AsStrided"
_VIEWS = {"Broadcast", "ExpandDims", "Flatten", "Reshape", "Squeeze", "Transpose", "Unflatten"}
_SHRINKING = {"Sum", "Max", "Min", "And", "Or", "ArgReduce", "Depends"}
_SAMPLING = {"Gather", "GatherAxis", "Slice"}


class Count(NamedTuple):
    passes: int
    launches: int


class _Marked(FusingProgram):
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

    def fused_norm(self, y: mx.array, *args: mx.array) -> mx.array:
        return self._launch(args, [(y.shape, y.dtype)])[0]

    def _launch(
        self, args: Sequence[mx.array], types: Sequence[tuple[tuple[int, ...], mx.Dtype]]
    ) -> list[mx.array]:
        """Linux has no such kernels, so this only links their results to their operands."""
        blanks = [mx.broadcast_to(mx.zeros((), dtype), shape) for shape, dtype in types]
        results = mx.depends(blanks, [*args])
        return [self.stored(result) for result in results]


def compiled_graph(function: Callable[..., object], *args: object) -> str:
    program = _Marked(function, *args)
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


@contextlib.contextmanager
def on_plugin(has_kernels: bool = False) -> Iterator[None]:
    """Makes jaxmps choose as it does when jax-mps is JAX's default device."""
    problem = None if has_kernels else "no release of jax-mps runs kernels"
    with (
        mock.patch.object(choice, "expects_plugin", lambda: True),
        mock.patch.object(choice, "why_no_plugin_kernels", lambda *_: problem),
        mock.patch.object(Mps, "problem", lambda *_: problem),
    ):
        jax.clear_caches()
        yield
    jax.clear_caches()


def workloads() -> list[Workload]:
    images, rows = (8, 64, 64, 64), (4096, 768)
    found = [
        Workload("batch norm", images),
        Workload("batch norm", images, activation="relu"),
        Workload("frozen batch norm", images, activation="relu"),
        Workload("instance norm", images),
        Workload("instance norm", images, channel_axis=1),
        Workload("group norm", images, activation="silu"),
        Workload("group norm", images, channel_axis=1),
        *(Workload(name, rows) for name in ROW_NORMS),
        PatchedLayerNorm("layer norm", rows),
        *(BranchNorm(name, (8, 512, 768)) for name in (DROPPED, GATED)),
        *(Activated(name, rows) for name in ("bias and exact GELU", "SwiGLU")),
        *(Workload(name, (512, 32000)) for name in ("cross entropy", "soft cross entropy")),
    ]
    return [dataclasses.replace(w, dtype=d) for w in found for d in ("float32", "bfloat16")]


def count_workload(
    workload: Workload, function: Callable[..., object], has_gradient: bool = True
) -> Count:
    varied, fixed, cotangent = jax.eval_shape(workload.arrays)
    if has_gradient:
        return count(forward_and_backward(function), varied, fixed, cotangent)
    return count(function, *varied, *fixed)


def counts_of(workload: Workload, has_gradient: bool) -> dict[str, Count]:
    """One count for each way to run the workload."""
    stock, ours = workload.with_xla, workload.with_jaxmps
    ways = {"flax or optax": stock, "accelerate": jaxmps.accelerate(stock), "function": ours}
    with on_plugin():
        counts = {name: count_workload(workload, f, has_gradient) for name, f in ways.items()}
    with on_plugin(has_kernels=True):
        kernels = dataclasses.replace(workload, backend="mps").with_jaxmps
        return counts | {"kernels": count_workload(workload, kernels, has_gradient)}


def pass_row(workload: Workload, has_gradient: bool) -> Row:
    """Each cell has the passes, with the launches in brackets."""
    cells = {n: "{} ({})".format(*c) for n, c in counts_of(workload, has_gradient).items()}
    return {"workload": workload.label, "gradient": "yes" if has_gradient else "no", **cells}
