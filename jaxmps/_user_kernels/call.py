"""One call of a user's kernel."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from .._backends.backend import Backend
from .._backends.choice import Request, usable_backends
from .._jax.call import Call
from .._jax.opaque import OpaqueCall
from .._jax.target import Target
from .._plan.common_launches import add_fill
from .definition import Definition
from .launches import Size, add_launch
from .loader import compile_error, load


@dataclasses.dataclass(frozen=True)
class KernelCall(OpaqueCall):
    encoded_definition: str
    output_shapes: tuple[Size, ...]
    grid: Size
    threadgroup: Size
    initial_values: tuple[bytes, ...] | None  # one element of each output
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
