"""The JAX primitive that launches a user's kernel."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from .._runtime import metal
from .._runtime.backends import REFERENCE, choose_backend, lower_on_backend, why_unusable
from .._runtime.native import PLATFORMS
from .._runtime.plan import Plan
from .._runtime.primitive import batched_primitive, result_type
from .._runtime.target import Target
from .definition import Definition
from .launches import Size, add_fill, add_launch
from .loader import compile_error


@dataclasses.dataclass(frozen=True)
class Call:
    encoded_definition: str
    output_shapes: tuple[Size, ...]
    grid: Size
    threadgroup: Size
    initial_values: tuple[bytes, ...] | None  # one element of each output
    backend: str | None

    @functools.cached_property
    def definition(self) -> Definition:
        return Definition.decode(self.encoded_definition)

    def __repr__(self) -> str:
        return f"{self.definition.name}(grid={self.grid}, threadgroup={self.threadgroup})"

    def __call__(self, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        # JAX takes a call's device and mesh from its operands, so it needs one.
        return _kernel_p.bind(*(inputs or [jnp.zeros((), jnp.uint8)]), call=self)

    def run(self, backend: str, *operands: jax.Array) -> list[jax.Array]:
        definition = self.definition
        plan = Plan(Target(backend), "float32")
        buffers = {
            array.name: plan.input(array.name, operand)
            for array, operand in zip(definition.inputs, operands, strict=False)
        }
        outputs = [
            plan.output(output.name, shape, jnp.dtype(output.dtype))
            for output, shape in zip(definition.outputs, self.output_shapes, strict=True)
        ]
        for output, value in zip(outputs, self.initial_values or (), strict=False):
            add_fill(plan, output, value)
        buffers |= {output.name: output for output in outputs}
        add_launch(plan, definition, buffers, self.grid, self.threadgroup)
        if not definition.inputs:
            plan.keep(plan.input("unused", operands[0]))
        return plan.run(outputs)


_kernel_p = batched_primitive("jaxmps_metal_kernel")


@_kernel_p.def_abstract_eval
def _result_types(*operands: Any, call: Call) -> list[Any]:
    pairs = zip(call.definition.outputs, call.output_shapes, strict=True)
    return [result_type(operands, shape, jnp.dtype(output.dtype)) for output, shape in pairs]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], call: Call) -> Any:
    """One launch per element, so that mapped arrays stay aligned and the others are shared."""
    mapped = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    results = jax.lax.map(lambda one: call([one.get(i, x) for i, x in enumerate(operands)]), mapped)
    return results, [0] * len(results)


def _refuse_derivative(primals: Any, tangents: Any, call: Call) -> Any:
    raise TypeError(
        f"jaxmps.metal_kernel: kernel {call.definition.name!r} has no derivative of its own. Give "
        "it one with jax.custom_vjp or jax.custom_jvp, or use jax.lax.stop_gradient on its inputs."
    )


def _choose(call: Call, platform: str | None, arrays: Sequence[Any]) -> str:
    if call.backend is None and platform == "cpu":
        # At any size: a Mac need not have a C++ compiler.
        return "metal" if not metal.type_problem(arrays) and metal.automatic.is_trusted() else "cpu"
    if platform is None or call.backend == REFERENCE:
        usable = [name for name in PLATFORMS if why_unusable(name) is None]
        raise ValueError(
            f"jaxmps.metal_kernel: kernel {call.definition.name!r} has no reference backend, and "
            f"runs only on a CPU device or an NVIDIA GPU. The backends for it here are {usable}."
        )
    return choose_backend(call.backend or platform, platform, arrays)


def _lower(ctx: Any, *operands: Any, call: Call, platform: str | None) -> Any:
    def lower(backend: str) -> Any:
        return mlir.lower_fun(functools.partial(call.run, backend))(ctx, *operands)

    backend = _choose(call, platform, [*ctx.avals_in, *ctx.avals_out])
    name = f"kernel {call.definition.name!r}"
    try:
        return lower_on_backend(name, backend, call.backend is None, lower)
    except metal.CompileError as refusal:
        raise compile_error(call.definition, backend, refusal.reason) from None


batching.primitive_batchers[_kernel_p] = _batch
ad.primitive_jvps[_kernel_p] = _refuse_derivative
for _platform in {None, *(platform for platform, _ in PLATFORMS.values())}:
    mlir.register_lowering(_kernel_p, functools.partial(_lower, platform=_platform), _platform)
