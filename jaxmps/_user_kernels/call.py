"""One call of a user's kernel, and the plan that it lowers to."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from .._backends.backend import Backend
from .._backends.choice import Request, usable_backends
from .._jax.call import Call
from .._jax.opaque import OpaqueCall
from .._jax.target import Target
from .._msl.params import Value
from .._plan.builder import PlanBuilder
from .._plan.common_launches import add_fill
from .._plan.geometry.user_kernels import user_grid
from .._plan.plan import Buffer, UserKernel
from .definition import Definition, Size
from .loader import compile_error, load
from .source import VARIANT, source_of


@dataclasses.dataclass(frozen=True)
class KernelCall(OpaqueCall):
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

    def no_backend_error(self) -> Exception:
        usable = [backend.name for backend in usable_backends()]
        return ValueError(
            f"jaxmps.metal_kernel: {self.title} has no reference backend, and runs only on a CPU "
            f"device, an NVIDIA GPU or jax-mps's device. The backends for it here are {usable}."
        )

    def no_derivative_error(self) -> Exception:
        return TypeError(
            f"jaxmps.metal_kernel: {self.title} has no derivative of its own. Give it one with "
            "jax.custom_vjp or jax.custom_jvp, or use jax.lax.stop_gradient on its inputs."
        )

    def compile_error(self, backend: Backend, log: str) -> Exception:
        return compile_error(self.definition, backend, log)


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
    flat_grid, threadgroups = user_grid(VARIANT, grid, threadgroup, elements)
    known = {k: v for name, b in buffers.items() for k, v in _metadata(name, b.shape).items()}
    params = {field.name: known[field.name] for field in source.metadata}
    params |= dict(
        options=dict(zip("xyz", threadgroup, strict=True)), grid=grid, groups=threadgroups
    )
    fast_math = definition.math_mode == "fast"
    user = UserKernel(grid, threadgroup, definition.encoded, fast_math, source.is_order_dependent)
    plan.launch_from(source, source.name, flat_grid, params, buffers, user_kernel=user)
