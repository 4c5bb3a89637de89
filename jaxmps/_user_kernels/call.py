"""One call of a user's kernel: its JAX primitive, and the plan that it lowers to."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad, mlir

from .._backends.backend import Backend, CompileError
from .._backends.choice import Request, lower_on_backend, usable_backends, user_kernel_backend
from .._jax import primitive
from .._jax.call import Call
from .._jax.operation import Target
from .._jax.primitive import Lowered, new_primitive, operand_types, result_type
from .._jax.workarounds import show_to_checkify
from .._msl.params import Value
from .._plan.builder import PlanBuilder, add_fill
from .._plan.device import ceil_div
from .._plan.plan import Buffer, Grid, UserKernel
from .entries import compile_error, load
from .source import VARIANT, Definition, Size, source_of

# What one thread of an unknown kernel is taken to cost, in elements visited.
_COST_PER_THREAD = 16


@dataclasses.dataclass(frozen=True)
class KernelCall:
    encoded_definition: str
    output_shapes: tuple[Size, ...]
    grid: Size
    threadgroup: Size
    initial_values: tuple[bytes, ...] | None  # `init_value`, as one element of each output
    request: Request

    @functools.cached_property
    def definition(self) -> Definition:
        return Definition.decode(self.encoded_definition)

    def __repr__(self) -> str:
        return f"{self.definition.name}(grid={self.grid}, threadgroup={self.threadgroup})"

    @property
    def title(self) -> str:
        return f"kernel {self.definition.name!r}"

    def result_types(self) -> list[jax.ShapeDtypeStruct]:
        pairs = zip(self.definition.outputs, self.output_shapes, strict=True)
        return [jax.ShapeDtypeStruct(shape, jnp.dtype(output.dtype)) for output, shape in pairs]

    def __call__(self, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        # JAX takes a call's device and mesh from its operands, so it needs at least one.
        return show_to_checkify(_kernel_p.bind(*(inputs or [jnp.zeros((), jnp.uint8)]), call=self))

    def run(self, backend: Backend, *operands: jax.Array) -> list[jax.Array]:
        definition = self.definition
        load(backend, self.encoded_definition)
        call = Call(Target(backend), "float32")
        buffers = {
            array.name: call.operand(array.name, operand)
            for array, operand in zip(definition.inputs, operands, strict=False)
        }
        outputs = [
            call.output(output.name, result.shape, result.dtype)
            for output, result in zip(definition.outputs, self.result_types(), strict=True)
        ]
        for output, value in zip(outputs, self.initial_values or (), strict=False):
            add_fill(call, output, value)
        buffers |= {output.name: output for output in outputs}
        add_launch(call, definition, buffers, self.grid, self.threadgroup)
        if not definition.inputs:
            call.keep(call.operand("unused", operands[0]))
        return call.run(outputs)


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
    """Adds the kernel to the plan. `grid` counts threads, and is at least one `threadgroup`."""
    source = source_of(definition.encoded)
    elements = sum(buffer.size for buffer in buffers.values())
    threadgroups = [*map(ceil_div, grid, threadgroup)]
    cost = max(_COST_PER_THREAD * math.prod(grid), elements)
    flat_grid = Grid(VARIANT, math.prod(threadgroups), math.prod(threadgroup), cost)
    known = {k: v for name, b in buffers.items() for k, v in _metadata(name, b.shape).items()}
    params = {field.name: known[field.name] for field in source.metadata}
    params |= dict(
        options=dict(zip("xyz", threadgroup, strict=True)), grid=grid, groups=threadgroups
    )
    fast_math = definition.math_mode == "fast"
    user = UserKernel(grid, threadgroup, definition.encoded, fast_math, source.is_order_dependent)
    plan.launch_from(source, source.name, flat_grid, params, buffers, user_kernel=user)


_kernel_p = new_primitive("jaxmps_metal_kernel", lambda *_, call: call.title)


@_kernel_p.def_abstract_eval
def _result_types(*operands: ShapedArray, call: KernelCall) -> list[ShapedArray]:
    return [result_type(operands, result.shape, result.dtype) for result in call.result_types()]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], call: KernelCall
) -> list[jax.Array]:
    """One launch per element, so that mapped arrays stay aligned and the others are shared."""
    mapped = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    return jax.lax.map(lambda one: call([one.get(i, x) for i, x in enumerate(operands)]), mapped)


def _refuse_derivative(*_: Sequence[jax.Array], call: KernelCall) -> NoReturn:
    raise TypeError(
        f"jaxmps.metal_kernel: {call.title} has no derivative of its own. Give it one with "
        "jax.custom_vjp or jax.custom_jvp, or use jax.lax.stop_gradient on its inputs."
    )


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, call: KernelCall, platform: str | None
) -> Lowered:
    def lower(backend: Backend) -> Lowered:
        return mlir.lower_fun(functools.partial(call.run, backend))(ctx, *operands)

    backend = user_kernel_backend(call.request, platform, [*operand_types(ctx), *ctx.avals_out])
    if backend is None:
        usable = [backend.name for backend in usable_backends()]
        raise ValueError(
            f"jaxmps.metal_kernel: {call.title} has no reference backend, and runs only on a CPU "
            f"device, an NVIDIA GPU or jax-mps's device. The backends for it here are {usable}."
        )
    try:
        return lower_on_backend(call.title, backend, call.request, lower)
    except CompileError as refusal:
        raise compile_error(call.definition, backend, refusal.reason) from None


primitive.define_batching(_kernel_p, _batch)
ad.primitive_jvps[_kernel_p] = _refuse_derivative
primitive.lower_by_platform(_kernel_p, _lower)
