"""Runs a program that was lowered for jax-mps as the plugin does, one MLX call per StableHLO op.

It supports only the operations that norms, activations and losses need.
"""

import functools
import json
import operator
from collections.abc import Callable, Sequence

import jax
import mlx.core as mx
import numpy as np
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

_DTYPES = {
    "i1": mx.bool_,
    "ui8": mx.uint8,
    "i32": mx.int32,
    "ui32": mx.uint32,
    "f16": mx.float16,
    "bf16": mx.bfloat16,
    "f32": mx.float32,
}
_ELEMENTWISE: dict[str, Callable[..., mx.array]] = {
    **{n: getattr(mx, n) for n in ("abs", "add", "divide", "floor", "log", "maximum", "minimum")},
    **{n: getattr(mx, n) for n in ("multiply", "rsqrt", "sign", "sqrt", "subtract", "tanh")},
    "and": mx.bitwise_and,
    "exponential": mx.exp,
    "is_finite": mx.isfinite,
    "log_plus_one": mx.log1p,
    "logistic": mx.sigmoid,
    "negate": mx.negative,
    "not": mx.logical_not,
    "or": mx.bitwise_or,
    "select": mx.where,
    "shift_left": mx.left_shift,
    "shift_right_arithmetic": mx.right_shift,
}
_REDUCTIONS = {"add": mx.sum, "maximum": mx.max, "minimum": mx.min, "and": mx.all, "or": mx.any}


def lowered_for_plugin(function: Callable[..., object], *args: object) -> jax.stages.Lowered:
    """Lowers with Shardy off, as the plugin does on a Mac."""
    before = jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        return jax.jit(function, keep_unused=True).trace(*args).lower(lowering_platforms=("mps",))
    finally:
        jax.config.update("jax_use_shardy_partitioner", before)


def module_for_plugin(function: Callable[..., object], *args: object) -> ir.Module:
    """The program as the plugin gets it, with CHLO's operations expanded."""
    module = lowered_for_plugin(function, *args).compiler_ir()
    stablehlo.register_stablehlo_passes()
    with module.context:
        pipeline = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
        passmanager.PassManager.parse(pipeline).run(module.operation)
    return module


def array_type(value: ir.Value) -> tuple[tuple[int, ...], mx.Dtype]:
    tensor = ir.RankedTensorType(value.type)
    return tuple(tensor.shape), _DTYPES[str(tensor.element_type)]


def short_name(op: ir.OpView) -> str:
    return op.operation.name.partition(".")[2]


class MlxProgram:
    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._module = module_for_plugin(function, *args)
        self._bodies = {f.name.value: f.entry_block for f in self._module.body.operations}
        self.argument_types = [array_type(x) for x in self._bodies["main"].arguments]

    def __call__(self, *args: mx.array) -> list[mx.array]:
        return self._run("main", args)

    def _run(self, name: str, args: Sequence[mx.array]) -> list[mx.array]:
        body = self._bodies[name]
        values = dict(zip(body.arguments, args, strict=True))
        *steps, last = body.operations
        for op in (step for step in steps if step.results):
            results = self.step(op, *(values[x] for x in op.operands))
            listed = [results] if isinstance(results, mx.array) else results
            values.update(zip(op.results, listed, strict=True))
        return [values[x] for x in last.operands]

    def broadcast(self, x: mx.array, shape: tuple[int, ...]) -> mx.array:
        return mx.broadcast_to(x, shape)

    def custom_call(self, op: ir.OpView, *args: mx.array) -> Sequence[mx.array]:
        name = op.attributes["call_target_name"].value.removeprefix("mps.")
        options = json.loads(op.attributes["backend_config"].value)
        norm = functools.partial(getattr(mx.fast, name.removesuffix("_bwd")), **options)
        return mx.vjp(norm, args[:-1], args[-1:])[1] if name.endswith("_bwd") else [norm(*args)]

    def step(self, op: ir.OpView, *args: mx.array) -> mx.array | Sequence[mx.array]:
        name, attributes, (shape, dtype) = short_name(op), op.attributes, array_type(op.results[0])
        match name:
            case "call":
                return self._run(attributes["callee"].value, args)
            case "custom_call":
                return self.custom_call(op, *args)
            case "optimization_barrier":
                return args
            case "constant":
                return _constant(attributes["value"], shape, dtype)
            case "convert":
                return args[0].astype(dtype)
            case "reshape":
                return args[0].reshape(shape)
            case "transpose":
                return args[0].transpose([*attributes["permutation"]])
            case "pad":
                widths = [
                    *zip(
                        attributes["edge_padding_low"], attributes["edge_padding_high"], strict=True
                    )
                ]
                return mx.pad(args[0], widths, constant_values=args[1])
            case "concatenate":
                return mx.concatenate([*args], attributes["dimension"].value)
            case "slice":
                parts = (attributes[n] for n in ("start_indices", "limit_indices", "strides"))
                return args[0][tuple(map(slice, *parts))]
            case "broadcast_in_dim":
                sizes = dict(zip(attributes["broadcast_dimensions"], args[0].shape, strict=True))
                kept = [sizes.get(axis, 1) for axis in range(len(shape))]
                return self.broadcast(args[0].reshape(kept), shape)
            case "iota":
                along = attributes["iota_dimension"].value
                kept = [size if axis == along else 1 for axis, size in enumerate(shape)]
                return self.broadcast(mx.arange(shape[along], dtype=dtype).reshape(kept), shape)
            case "compare":
                direction = str(attributes["comparison_direction"]).rstrip(">")[-2:]
                return getattr(operator, direction.lower())(*args)
            case "reduce" if len(op.results) == 2:  # the only such reduction here is an argmax
                (axis,) = attributes["dimensions"]
                return args[0].max(axis), args[0].argmax(axis).astype(mx.int32)
            case "reduce":
                # Like the plugin, this ignores the initial value.
                body = short_name(op.regions[0].blocks[0].operations[0])
                return _REDUCTIONS[body](args[0], [*attributes["dimensions"]])
            # The gathers and scatters are only those that pick one class for each position.
            case "gather" if args[0].shape == (*shape, 1):
                return args[0].reshape(shape)
            case "scatter" if shape == (*args[2].shape, 1):
                return args[0] + args[2].reshape(shape)
            case "gather" if args[0].ndim == 1:
                return mx.take(args[0], args[1]).reshape(shape)
            case "gather":
                indices = args[1].reshape(*args[0].shape[:-1], 1)
                return mx.take_along_axis(args[0], indices, -1).reshape(shape)
            case "scatter":
                table = args[0].reshape(-1, shape[-1])
                places = mx.arange(table.shape[0]), args[1].reshape(-1)
                return table.at[places].add(args[2].reshape(-1)).reshape(shape)
        return _ELEMENTWISE[name](*args)


def _constant(value: ir.DenseElementsAttr, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    if value.is_splat:
        return mx.broadcast_to(mx.array(value.get_splat_value().value, dtype), shape)
    return mx.array(np.asarray(value))
