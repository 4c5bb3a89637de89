"""The public `metal_kernel`, and the `MetalKernel` that it returns."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from . import arguments
from .arguments import check
from .call import KernelCall
from .source import Definition, Input, Output, source_of

# MLX passes an array with fewer elements than this in the constant address space.
_CONSTANT_SPACE_LIMIT = 8


@dataclasses.dataclass(frozen=True)
class MetalKernel:
    """What `metal_kernel` returns. Call it to launch the kernel."""

    name: str
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    source: str = dataclasses.field(repr=False)
    header: str = dataclasses.field(repr=False)
    atomic_outputs: bool
    math_mode: str

    def __call__(
        self,
        *,
        inputs: Sequence[ArrayLike],
        output_shapes: Sequence[Sequence[int]],
        output_dtypes: Sequence[DTypeLike],
        grid: Sequence[int],
        threadgroup: Sequence[int],
        template: Sequence[tuple[str, DTypeLike | int | bool]] | None = None,
        init_value: float | None = None,
        verbose: bool = False,
        backend: str | None = None,
    ) -> list[jax.Array]:
        """Launches the kernel, and returns a list with one array for each output name.

        Args:
            inputs: One array or Python number for each input name.
            output_shapes: One shape for each output name.
            output_dtypes: One dtype for each output name.
            grid: The number of threads, not of threadgroups, along x, y and z.
            threadgroup: Threads in a group along each axis, at most 1024 in all. Groups at the
                grid's edges are partial, so no thread lies outside the grid.
            template: Pairs of a name and a dtype, int or bool, known at compile time.
            init_value: Fills every output first. Without it they start undefined.
            verbose: Prints the generated MSL.
            backend: "metal", "mps", "cuda", "cpu", or "simulator" to debug the kernel. None means
                JAXMPS_BACKEND if set, else the best for the arrays' device.
        """
        given = arguments.sequence("inputs", inputs, self.input_names)
        arrays = list(map(arguments.input_array, self.input_names, given))
        shapes = tuple(
            arguments.size("each output shape", shape)
            for shape in arguments.sequence("output_shapes", output_shapes, self.output_names)
        )
        definition = self._definition(arrays, output_dtypes, template)
        grid, threadgroup = arguments.geometry(grid, threadgroup)
        initial = None
        if init_value is not None:
            initial = tuple(arguments.initial_value(init_value, *o) for o in definition.outputs)
        call = KernelCall(
            definition.encoded, shapes, grid, threadgroup, initial, check.backend(backend)
        )
        if verbose:
            print(source_of(definition.encoded).text)
        if 0 in grid or all(0 in shape for shape in shapes):
            return _without_launch(call)
        return call(arrays)

    def _definition(
        self, arrays: Sequence[jax.Array], output_dtypes: object, given_template: object
    ) -> Definition:
        dtypes = arguments.sequence("output_dtypes", output_dtypes, self.output_names)
        template = arguments.template(given_template)
        arguments.distinct_names(
            [*self.input_names, *self.output_names, *(argument.name for argument in template)]
        )
        for name, array in zip(self.input_names, arrays, strict=True):
            if f"{name}_shape" in self.source and max(array.shape, default=0) >= 2**31:
                raise check.value_error(f"{name}_shape holds ints, too small for {array.shape}")
        inputs = tuple(
            Input(name, array.dtype.name, array.ndim, array.size < _CONSTANT_SPACE_LIMIT)
            for name, array in zip(self.input_names, arrays, strict=True)
        )
        outputs = tuple(
            Output(name, arguments.output_dtype(name, dtype, self.atomic_outputs))
            for name, dtype in zip(self.output_names, dtypes, strict=True)
        )
        options = (template, self.atomic_outputs, self.math_mode)
        return Definition(self.name, self.source, self.header, inputs, outputs, *options)


def _without_launch(call: KernelCall) -> list[jax.Array]:
    """Returns the outputs of a call that has no threads, or whose outputs are all empty."""
    results = []
    initial = call.initial_values
    for i, (name, dtype) in enumerate(call.definition.outputs):
        shape = call.output_shapes[i]
        if initial is None and 0 not in shape:
            raise check.value_error(
                f"grid {call.grid} has no threads to write output {name!r}; give an init_value"
            )
        value = np.frombuffer(initial[i], jnp.dtype(dtype))[0] if initial else 0
        results.append(jnp.full(shape, value, dtype))
    return results


def metal_kernel(
    name: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    source: str,
    header: str = "",
    ensure_row_contiguous: bool = True,
    atomic_outputs: bool = False,
    compile_options: Mapping[str, str] | None = None,
) -> MetalKernel:
    """Turns a kernel in Metal Shading Language into a JAX function, for a GPU or a CPU.

    The contract is that of MLX's `mx.fast.metal_kernel`. The kernel is compiled when it is first
    called. It is native code, and runs with the privileges of the process. It composes with `jit`
    and `vmap`; `jax.custom_vjp` gives it a gradient. docs/custom-kernels.md has the details.

    Run a ported kernel with `backend="simulator"` first. It reports two bugs that a GPU may
    hide: a read outside an array whose value is discarded, which can fail on a CPU, and a
    missing barrier, which gives wrong numbers there.

    Args:
        name: Appears in errors and profiles.
        input_names: Each becomes a pointer to an input's elements, or a reference for a 0-d
            array. The body may also use `<name>_shape`, `<name>_strides` and `<name>_ndim`.
        output_names: Each becomes a pointer to an output's elements.
        source: The body of the kernel function. Attributes such as `thread_position_in_grid` are
            variables in it.
        header: MSL that goes before the function.
        ensure_row_contiguous: Has no effect, since JAX always passes row-major arrays.
        atomic_outputs: Makes every output a pointer to atomics.
        compile_options: May hold "math_mode": "safe" (the default), "relaxed" or "fast", which
            also defines `__FAST_MATH__`.
    """
    inputs, outputs = (
        tuple(arguments.identifier(f"each of {key}", n) for n in arguments.sequence(key, names))
        for key, names in [("input_names", input_names), ("output_names", output_names)]
    )
    if not outputs:
        raise check.value_error("output_names must name at least one output; got none")
    if len(inputs) + len(outputs) > arguments.MAX_ARRAYS:
        raise check.value_error(
            f"a kernel takes at most {arguments.MAX_ARRAYS} inputs and outputs together; got "
            f"{len(inputs) + len(outputs)}"
        )
    arguments.distinct_names([*inputs, *outputs])
    return MetalKernel(
        arguments.identifier("name", name),
        inputs,
        outputs,
        arguments.text("source", source),
        arguments.text("header", header),
        bool(atomic_outputs),
        arguments.math_mode(compile_options),
    )
